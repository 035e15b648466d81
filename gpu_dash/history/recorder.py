"""The buffer and the one thread between calls and the store, so that no call ever waits for a disk."""

from __future__ import annotations

import contextlib
import logging
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable

from ..config.settings import Settings
from ..core import environment
from ..core.call_state import CallSpec
from ..core.records import BLAMELESS, CallRecord
from . import paths
from .archive.sync import Archiver
from .recovery import LocalStore
from .rows import Batch, Sample, StoredCall, levels_of
from .store import Store

WRITE_EVERY_S = 0.25
BUSY_SAMPLE_S = 1.0
IDLE_SAMPLE_S = 15.0
PRUNE_EVERY_S = 30.0
_RECENT = 1000
_BUFFER = 20_000
_PROBE = 100
_MOST_BYTES_IN_MEMORY = 32 * 2**20

_Ended = tuple[CallRecord, CallSpec, tuple[object, ...]]

log = logging.getLogger("gpu_dash")


class History:
    """`sample` reads the devices. When it gives `None` its owner is gone, and the threads end.

    `after_write` is work on the store that must keep off the path of calls.
    """

    def __init__(
        self,
        settings: Settings,
        sample: Callable[[], list[Sample] | None],
        after_write: Callable[[Callable[[], Store]], None] = lambda store: None,
    ) -> None:
        self.dropped = 0
        """Records that were made but will never be stored."""
        self.revision = 0
        """Goes up with each record."""
        self.writing_since: float | None = None
        self.disk_mb: tuple[float, float] | None = None
        """Used and total, of the disk that holds the home folder."""
        path, folder = paths.store_and_archive(settings, environment.is_emulated())
        self.local = LocalStore(path)
        self.archiver = None if folder is None else Archiver(folder, settings, self.local, self._unstored)
        self._settings = settings
        self._sample, self._after_write = sample, after_write
        self._recent: deque[CallRecord] = deque(maxlen=_RECENT)
        self._judged: deque[CallRecord] = deque(maxlen=_RECENT)
        self._failed: deque[CallRecord] = deque(maxlen=_RECENT)
        self._unwritten: deque[_Ended] = deque()
        self._starts: list[float] = []
        self._follower: Callable[[CallRecord], None] | None = None
        self._unheard: deque[CallRecord] = deque(maxlen=5 * _BUFFER)
        self._writing = threading.RLock()
        self._unstarted = threading.Lock()
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None
        self._last_samples: list[Sample] = []

    def start(self) -> bool:
        """True the first time."""
        if first := self._unstarted.acquire(blocking=False):
            self._starts.append(time.time())
            self._thread = threading.Thread(target=self._run, name="gpu-dash-history", daemon=True)
            self._thread.start()
            if self.archiver is not None:
                self.archiver.start()
        return first

    def add(self, record: CallRecord, spec: CallSpec, more: tuple[object, ...] = ()) -> None:
        """Takes no lock, so it is safe anywhere. `more` is a StoredCall's fields after the limits."""
        self._recent.append(record)
        if record.outcome not in BLAMELESS:
            self._judged.append(record)
        if record.error is not None:
            self._failed.append(record)
        if self._follower is not None:
            self._unheard.append(record)
        if len(self._unwritten) < _BUFFER:
            self._unwritten.append((record, spec, more))
        else:
            self.dropped += 1
        self.revision += 1

    def recent(self, limit: int) -> list[CallRecord]:
        """This process's records, newest first, with their error text."""
        return list(self._recent.copy())[::-1][:limit]

    def judged(self) -> list[CallRecord]:
        """The same for those that say something of the app's health, which refusals cannot crowd out."""
        return list(self._judged.copy())[::-1]

    def error_texts(self) -> dict[str, str | None]:
        return {record.id: record.error for record in self._failed.copy()}

    def follow(self, follower: Callable[[CallRecord], None]) -> None:
        """Have every record told to `follower`, off the path of its call, by the time `tell` returns."""
        self._unheard.extend(self._recent.copy())
        self._follower = follower

    def tell(self) -> None:
        with contextlib.suppress(IndexError):
            while self._follower is not None:
                self._follower(self._unheard.popleft())

    def store(self) -> Store:
        """The store, with every record made so far in it. This waits for the disk."""
        self._write([])
        return self.local.store()

    def save(self) -> None:
        """Write the store and the archive now. This waits for both disks."""
        if self._thread is None:
            return
        if self._closing.is_set():
            self._thread.join()  # It saves as it ends.
        else:
            self._save()

    def close(self, wait_s: float = 5) -> None:
        self._closing.set()
        if self._thread is not None:
            self._thread.join(wait_s)

    def _run(self) -> None:
        sample_at = prune_at = 0.0
        while True:
            now = time.monotonic()
            samples: list[Sample] | None = []
            if now >= sample_at:
                sample_at, samples = now + BUSY_SAMPLE_S, self._take_samples()
            self.tell()
            self._write(samples or [])
            self._attempt(lambda _: self._after_write(self.store))
            if now >= prune_at:
                prune_at = now + PRUNE_EVERY_S
                self._attempt(self._prune)
            if samples is None or self._closing.wait(WRITE_EVERY_S):
                break
        if self.archiver is not None:
            self.archiver.close()
        self._save()
        self.local.close()

    def _save(self) -> None:
        self._write([])
        if self.archiver is not None:
            self.archiver.send_now()

    def _take_samples(self) -> list[Sample] | None:
        """Each second's readings are kept if they differ from the last, so an idle app stores few."""
        try:
            samples = self._sample()
        except Exception:
            log.debug("The devices could not be read.", exc_info=True)
            return []
        if samples is None:
            return None
        last = self._last_samples
        if len(last) == len(samples) and all(map(_adds_nothing, last, samples)):
            return []
        self._last_samples = samples
        return samples

    def _as_stored(self, waiting: list[_Ended]) -> list[StoredCall]:
        calls = [
            StoredCall.from_record(record, spec.time_limit, spec.memory_mb, *more)
            for record, spec, more in waiting
        ]
        if self._settings.store_error_text:
            return calls
        return [call if call.error is None else call._replace(error=None) for call in calls]

    def _unstored(self) -> list[StoredCall]:
        self._write([])
        return self._as_stored(list(self._unwritten.copy())) if self.local.problem else []

    def _write(self, samples: list[Sample]) -> None:
        with self._writing:
            self.writing_since = time.monotonic()
            try:
                # A disk that has failed is tried with a few calls first, as the backlog is costly to prepare.
                is_probed = self.local.on_disk and self.local.problem is not None
                if not is_probed or self._write_some(_PROBE, samples):
                    self._write_some(_BUFFER, samples)
            finally:
                self.writing_since = None

    def _write_some(self, most: int, samples: list[Sample]) -> bool:
        waiting = [self._unwritten.popleft() for _ in range(min(most, len(self._unwritten)))]
        batch = Batch(self._as_stored(waiting), levels_of(samples), self._starts)
        if not (any(batch) and self._attempt(lambda store: self._add(store, batch))):
            self._unwritten.extendleft(reversed(waiting))
            return False
        self._starts = []
        if self.local.on_disk:
            self.local.report(None)
        return True

    def _add(self, store: Store, batch: Batch) -> None:
        """A call with a value that SQLite cannot hold must not keep all later ones out."""
        try:
            store.add(batch)
        except (OverflowError, ValueError):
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
        most_bytes = self._settings._most_bytes()
        if not self.local.on_disk:
            most_bytes = min(most_bytes, _MOST_BYTES_IN_MEMORY)
        retention_s = self._settings._retention_s()
        now = self.local.trusted_now(retention_s)
        store.prune(now - retention_s, most_bytes, now)

    def _attempt(self, action: Callable[[Store], None]) -> bool:
        try:
            action(self.local.store())
        except Exception as error:
            self.local.report(
                f"{self.local.path} cannot be written: {error}. Calls wait in memory until it can."
            )
            return False
        return True


def _adds_nothing(last: Sample, new: Sample) -> bool:
    steady = last.reserved_mb == new.reserved_mb and abs((last.used_mb or 0) - (new.used_mb or 0)) < 8
    return steady and new.at - last.at < IDLE_SAMPLE_S
