"""The buffer and the one thread between calls and the store, so that no call ever waits for a disk."""

from __future__ import annotations

import dataclasses
import logging
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from ..records import CallRecord
from ..settings import Settings
from .store import Sample, Store

WRITE_EVERY_S = 0.25
BUSY_SAMPLE_S = 1.0
IDLE_SAMPLE_S = 15.0
_PRUNE_EVERY_S = 3600.0
_RECENT = 1000
_BUFFER = 20_000
_EXIT_WAIT_S = 2.0

log = logging.getLogger("gpu_dash")


class History:
    """`sample` reads the devices. When it gives `None` its owner is gone, and the thread ends."""

    def __init__(self, path: Path, settings: Settings, sample: Callable[[], list[Sample] | None]) -> None:
        self.dropped = 0
        """Records that were made but will never be stored."""
        self.problem: str | None = None
        """Why history is not reaching the disk right now."""
        self._path = path
        self._settings = settings
        self._sample = sample
        self._recent: deque[CallRecord] = deque(maxlen=_RECENT)
        self._unwritten: deque[CallRecord] = deque()
        self._store: Store | None = None
        self._on_disk = False
        self._writing = threading.RLock()
        self._unstarted = threading.Lock()
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None
        self._last_samples: list[Sample] = []

    def start(self) -> None:
        if self._unstarted.acquire(blocking=False):
            self._thread = threading.Thread(target=self._run, name="gpu-dash-history", daemon=True)
            self._thread.start()

    def add(self, record: CallRecord) -> None:
        """Takes no lock, so it is safe anywhere."""
        self._recent.append(record)
        if len(self._unwritten) < _BUFFER:
            self._unwritten.append(record)
        else:
            self.dropped += 1

    def recent(self, limit: int) -> list[CallRecord]:
        """This process's records, newest first, with their error text."""
        return list(self._recent.copy())[::-1][:limit]

    def store(self) -> Store:
        """The store, with every record made so far in it."""
        self._write([])
        return self._open()

    def close(self) -> None:
        self._closing.set()
        if self._thread is not None:
            self._thread.join(_EXIT_WAIT_S)

    def _run(self) -> None:
        sample_at = prune_at = 0.0
        while True:
            now = time.monotonic()
            samples: list[Sample] | None = []
            if now >= sample_at:
                sample_at, samples = now + BUSY_SAMPLE_S, self._take_samples()
            self._write(samples or [])
            if now >= prune_at:
                prune_at = now + _PRUNE_EVERY_S
                self._attempt(lambda s: s.drop_before(time.time() - 86_400 * self._settings.retention_days))
            if samples is None or self._closing.wait(WRITE_EVERY_S):
                break
        self._write([])
        self._open().close()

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

    def _write(self, samples: list[Sample]) -> None:
        with self._writing:
            calls = [self._unwritten.popleft() for _ in range(len(self._unwritten))]
            if not self._settings.store_error_text:
                calls = [
                    call if call.error is None else dataclasses.replace(call, error=None) for call in calls
                ]
            if (calls or samples) and not self._attempt(lambda store: store.add(calls, samples)):
                self._unwritten.extendleft(reversed(calls))

    def _attempt(self, action: Callable[[Store], None]) -> bool:
        try:
            action(self._open())
        except (sqlite3.Error, OSError) as error:
            self._report(f"{self._path} cannot be written: {error}. Calls wait in memory until it can.")
            return False
        if self._on_disk:
            self.problem = None
        return True

    def _open(self) -> Store:
        with self._writing:
            if self._store is None:
                try:
                    self._store, self._on_disk = Store(self._path), True
                except (sqlite3.Error, OSError) as error:
                    self._store = Store(None)
                    self._report(
                        f"{self._path} cannot be opened: {error}. It is left as it is, and history is kept "
                        "in memory until the app stops. GPU_DASH_HOME chooses another folder."
                    )
            return self._store

    def _report(self, problem: str) -> None:
        if problem != self.problem:
            log.warning("%s", problem)
        self.problem = problem


def _adds_nothing(last: Sample, new: Sample) -> bool:
    steady = last.reserved_mb == new.reserved_mb and abs((last.used_mb or 0) - (new.used_mb or 0)) < 8
    return steady and new.at - last.at < IDLE_SAMPLE_S
