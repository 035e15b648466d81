"""Buffers finished calls in memory and writes them to the store on a thread, so no call waits for a disk."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import logging
import math
import shutil
import sys
import threading
import time
from collections import deque
from collections.abc import Callable

from ..config.settings import Settings
from ..core import clock, environment
from ..core.records import CallDetails, CallRecord
from ..profiling import sampler
from . import paths, pruning
from .archive.sync import Archiver
from .details import input_files
from .details.recorder import DetailRecorder
from .events.recorder import EventRecorder
from .messages import Messages
from .recovery import LocalStore, retry_if_replaced
from .refusals import RefusalMerger
from .rows import Batch, Sample, StoredCall, call_count, ended_at, peaks_from
from .store import Store

WRITE_EVERY_S = 0.25
_BUSY_SAMPLE_S = 1.0
IDLE_SAMPLE_S = 15.0
_PRUNE_EVERY_S = 30.0
_RECENT_CALLS = 1000
_RECENT_REFUSALS = 500
_BUFFER_SIZE = 20_000
_BUFFER_SHARE_FOR_REFUSALS = 0.1
"""`queue_full` records are dropped once this share of the buffer is used, to leave room for real calls."""
_TRIAL_WRITE_CALLS = 100
_MAX_BYTES_IN_MEMORY = 32 * 2**20
_REBUILD_PAUSE_FACTOR = 3
"""After each step of a rebuild, the thread pauses for this many times the step's CPU time."""

_FinishedCall = tuple[CallRecord, CallDetails]

log = logging.getLogger("gpu_dash")


class History:
    """Records the calls and memory readings of one `Engine`.

    Args:
        sample: Reads each device's memory. It returns `None` once the engine has been garbage-collected, and
            the threads then end.
        after_write: Runs on the history thread after each write, for work on the store that must not
            delay a call. It is given a function that returns the store.
        on_refusal: Is given each `queue_full` record, after a flood has been merged.
    """

    def __init__(
        self,
        settings: Settings,
        sample: Callable[[], list[Sample] | None],
        after_write: Callable[[Callable[[], Store]], None] = lambda store: None,
        on_refusal: Callable[[CallRecord, CallDetails], None] = lambda record, details: None,
    ) -> None:
        self.dropped = 0
        """How many finished calls will never be stored."""
        self.revision = 0
        """Goes up by one with each finished call."""
        self.writing_since: float | None = None
        """When the current write began, by `clock.now()`."""
        self.disk_mb: tuple[float, float] | None = None
        """The used and the total space of the disk that holds the home folder."""
        path, folder = paths.store_and_archive(settings, environment.is_emulated())
        self.local = LocalStore(path)
        self.archiver = None if folder is None else Archiver(folder, settings, self.local, self._unstored)
        self.details = DetailRecorder(paths.inputs_beside(path), settings.store_error_text)
        self.events = EventRecorder()
        self.messages = Messages()
        self.refusals = RefusalMerger(self.add)
        """Add `queue_full` records here, so that a flood of them is merged."""
        self._settings = settings
        self._sample, self._after_write, self._on_refusal = sample, after_write, on_refusal
        self._recent: deque[_FinishedCall] = deque(maxlen=_RECENT_CALLS)
        self._recent_refusals: deque[_FinishedCall] = deque(maxlen=_RECENT_REFUSALS)
        self._unwritten: deque[_FinishedCall] = deque()
        self._unwritten_starts: list[float] = []
        self._subscriber: Callable[[StoredCall], None] | None = None
        self._unpublished: deque[_FinishedCall] = deque(maxlen=5 * _BUFFER_SIZE)
        self._write_lock = threading.RLock()
        self._start_once = threading.Lock()
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None
        self._last_samples: list[Sample] = []

    @property
    def is_restoring(self) -> bool:
        """Whether the archive may still hold older calls that the store lacks."""
        return self.archiver is not None and not self.archiver.has_read_all

    @property
    def is_closed(self) -> bool:
        return self._closing.is_set()

    def start(self) -> bool:
        """Start the threads. Return False if they were already started."""
        if is_first := self._start_once.acquire(blocking=False):
            self._unwritten_starts.append(time.time())
            self._thread = threading.Thread(target=self._run, name="gpu-dash-history", daemon=True)
            self._thread.start()
            if self.archiver is not None:
                self.archiver.start()
        return is_first

    def add(self, record: CallRecord, details: CallDetails) -> None:
        """Put a finished call in the buffer. This takes no lock, so it is safe to call from anywhere."""
        finished = record, details
        is_refusal = record.outcome == "queue_full"
        (self._recent_refusals if is_refusal else self._recent).append(finished)
        if is_refusal:
            self._on_refusal(record, details)
        if record.error is not None:
            self.messages.add(record, details.chained_error)
        if self._subscriber is not None:
            self._unpublished.append(finished)
        if len(self._unwritten) < (_BUFFER_SIZE * _BUFFER_SHARE_FOR_REFUSALS if is_refusal else _BUFFER_SIZE):
            self._unwritten.append(finished)
        else:
            self.dropped += call_count(record)
        self.revision += 1

    def recent(self, limit: int) -> list[CallRecord]:
        """Return this process's latest records, newest first, with their error text.

        `queue_full` records have a buffer of their own, so that a flood of them cannot push out real calls.
        """
        self.events.wait_for_deploy()
        buffers = reversed(self._recent.copy()), reversed(self._recent_refusals.copy())
        merged = heapq.merge(*buffers, key=lambda finished: ended_at(finished[0]), reverse=True)
        return [record for record, _ in itertools.islice(merged, min(limit, sys.maxsize))]

    def subscribe(self, subscriber: Callable[[StoredCall], None]) -> None:
        """Have `publish` pass recent and future calls to `subscriber`. It replaces any earlier subscriber."""
        self._unpublished.extend([*self._recent.copy(), *self._recent_refusals.copy()])
        self._subscriber = subscriber

    def publish(self) -> None:
        """Pass the calls that have ended to the subscriber now. The history thread also does this."""
        with contextlib.suppress(IndexError):
            while self._subscriber is not None:
                self._subscriber(StoredCall.combine(*self._unpublished.popleft()))

    def store(self) -> Store:
        """Write the buffered calls, and return the store. This waits for the disk."""
        self._write([])
        return self.local.store()

    def save(self) -> None:
        """Write the store and the archive now. This waits for both disks."""
        if self._thread is None:
            return
        if self._closing.is_set():
            self._thread.join()  # The thread saves before it ends.
        else:
            self._save()

    def close(self, wait_s: float = 5) -> None:
        self._closing.set()
        if self._thread is not None:
            self._thread.join(wait_s)

    def _run(self) -> None:
        sample_at = prune_at = -math.inf
        while True:
            sampler.catch_up()
            now = clock.now()
            samples: list[Sample] | None = []
            if now >= sample_at:
                sample_at, samples = now + _BUSY_SAMPLE_S, self._take_samples()
            self.refusals.flush(only_due=True)
            self.publish()
            self._write(samples or [])
            self._attempt(lambda _: self._after_write(self.store))
            if now >= prune_at:
                prune_at = now + _PRUNE_EVERY_S
                self.events.record_run_if_due()
                self._attempt(self._prune)
            if samples is None or self._wait_for_next_write():
                break
        if self.archiver is not None:
            self.archiver.close()
        self._save()
        self.local.close()

    def _wait_for_next_write(self) -> bool:
        """Use the time until the next write to rebuild roll-ups, if needed. Return True if closing."""
        write_at = clock.now() + WRITE_EVERY_S

        def rebuild(store: Store) -> None:
            cpu_s = time.thread_time()
            while clock.now() < write_at and store.rollups.rebuild_step():
                # The pause releases the GIL, so that the app's calls can run.
                if clock.wait(self._closing, _REBUILD_PAUSE_FACTOR * (time.thread_time() - cpu_s)):
                    return
                cpu_s = time.thread_time()

        self._attempt(rebuild)
        return clock.wait(self._closing, write_at - clock.now())

    def _save(self) -> None:
        self.refusals.flush()
        self.events.record_run()
        self._write([])
        if self.archiver is not None:
            self.archiver.send_now()

    def _take_samples(self) -> list[Sample] | None:
        """Return the memory readings, or [] if they match the last ones, so an idle app stores few rows."""
        try:
            samples = self._sample()
        except Exception:
            log.debug("The devices could not be read.", exc_info=True)
            return []
        if samples is None:
            return None
        last = self._last_samples
        if len(last) == len(samples) and all(map(_is_redundant, last, samples)):
            return []
        self._last_samples = samples
        return samples

    def _to_rows(self, finished: list[_FinishedCall]) -> list[StoredCall]:
        calls = [StoredCall.combine(record, details) for record, details in finished]
        if self._settings.store_error_text:
            return calls
        return [
            call if call.error is None else call._replace(error=None, chained_error=None) for call in calls
        ]

    def _unstored(self) -> list[StoredCall]:
        """Return the calls that are still in the buffer because the store is failing."""
        self._write([])
        return self._to_rows(list(self._unwritten.copy())) if self.local.problem else []

    def _write(self, samples: list[Sample]) -> None:
        self.events.wait_for_deploy()
        with self._write_lock:
            self.writing_since = clock.now()
            try:
                # After a failure, try a few calls first. Preparing the whole backlog each time is costly.
                has_failed = self.local.on_disk and self.local.problem is not None
                if not has_failed or self._write_up_to(_TRIAL_WRITE_CALLS, samples):
                    self._write_up_to(_BUFFER_SIZE, samples)
                for recorder in (self.events, self.details):
                    if recorder.has_unwritten and not (self.local.on_disk and self.local.problem):
                        self._attempt(recorder.write)
                self.details.write_inputs(self._settings._max_history_bytes())
            finally:
                self.writing_since = None

    def _write_up_to(self, limit: int, samples: list[Sample]) -> bool:
        """Write `samples` and up to `limit` buffered calls. Return whether anything was written."""
        finished = [self._unwritten.popleft() for _ in range(min(limit, len(self._unwritten)))]
        batch = Batch(self._to_rows(finished), peaks_from(samples), self._unwritten_starts)
        if not (any(batch) and self._attempt(lambda store: self._add_batch(store, batch))):
            self._unwritten.extendleft(reversed(finished))
            return False
        self._unwritten_starts = []
        if self.local.on_disk:
            self.local.set_problem(None)
        return True

    def _add_batch(self, store: Store, batch: Batch) -> None:
        try:
            store.add(batch)
        except (OverflowError, ValueError):
            # A call has a value that SQLite cannot hold. Drop it, or it would block every later call.
            store.add(batch._replace(calls=()))
            for call in batch.calls:
                try:
                    store.add(Batch([call]))
                except (OverflowError, ValueError):
                    self.dropped += 1

    def _prune(self, store: Store) -> None:
        with contextlib.suppress(OSError):
            disk = shutil.disk_usage(self._settings.home)
            self.disk_mb = disk.used / 2**20, (disk.used + disk.free) / 2**20
        max_bytes = self._settings._max_history_bytes()
        retention_s = self._settings._retention_s()
        now = self.local.trusted_now(retention_s)
        with contextlib.suppress(OSError):
            max_bytes -= input_files.prune(self.details.inputs_folder, now - retention_s, max_bytes)
        if not self.local.on_disk:
            max_bytes = min(max_bytes, _MAX_BYTES_IN_MEMORY)
        pruning.prune(store, now - retention_s, max_bytes, now)

    def _attempt(self, action: Callable[[Store], None]) -> bool:
        """Run `action` on the store. If it fails, report that and return False."""
        try:
            retry_if_replaced(lambda: action(self.local.store()))
        except Exception as error:
            self.local.set_problem(
                f"{self.local.path} cannot be written: {error}. Calls wait in memory until it can."
            )
            return False
        return True


def _is_redundant(last: Sample, new: Sample) -> bool:
    is_steady = last.reserved_mb == new.reserved_mb and abs((last.used_mb or 0) - (new.used_mb or 0)) < 8
    return is_steady and new.at - last.at < IDLE_SAMPLE_S
