"""The thread that keeps the store and the archive in step. A slow bucket holds up nothing but this."""

from __future__ import annotations

import logging
import math
import random
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from ...config.settings import Settings
from .. import paths
from ..recovery import LocalStore
from ..rows import Batch, StoredCall
from . import segments
from .folder import Archive

SYNC_EVERY_S = 50.0
"""At most. It is under a minute, to leave time for the writing."""
_chance = random.Random()
"""Replicas that kept in step would merge the same segments again and again."""

log = logging.getLogger("gpu_dash")

T = TypeVar("T")


class Archiver:
    """`unstored` gives the calls that the local store has been unable to take."""

    def __init__(
        self, folder: Path, settings: Settings, local: LocalStore, unstored: Callable[[], list[StoredCall]]
    ) -> None:
        self.folder = folder
        self.synced_at: float | None = None
        """When the archive last had everything."""
        self.problem: str | None = None
        self.warnings: list[str] = []
        self.left_to_restore = 0
        self.is_mounted = True
        self.restored = threading.Event()
        """Set once the first sync has ended, well or not."""
        self._archive = Archive(folder)
        self._settings = settings
        self._local = local
        self._unstored = unstored
        self._spilled: set[str] = set()
        self._folder_seen = False
        self._clock_checked = False
        self._horizon_checked = False
        self._send_at = 0.0
        self._sending = threading.Lock()
        self._closing = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, name="gpu-dash-archive", daemon=True).start()

    def close(self) -> None:
        self._closing.set()

    def _run(self) -> None:
        while not self._closing.is_set():
            self.sync()
            self._closing.wait(self._send_at - time.monotonic())

    def sync(self) -> None:
        # Each step is tried whatever came of the last: tidying is what frees a full archive.
        problems = [self._attempt(step) for step in (self._send, self._take_in, self._tidy)]
        problem = next(filter(None, problems), None)
        self.left_to_restore = 0
        warnings = self._archive.warnings()
        for news in [problem, *warnings]:
            if news is not None and news not in [self.problem, *self.warnings] and not self._closing.is_set():
                log.warning("%s", news)
        self.problem, self.warnings = problem, warnings
        self.restored.set()

    def send_now(self) -> None:
        if problem := self._attempt(self._send):
            log.warning("%s", problem)

    def _attempt(self, step: Callable[[], None]) -> str | None:
        try:
            step()
        except OSError as error:
            return f"The archive in {self.folder} cannot be used: {error.strerror or error}."
        except sqlite3.Error as error:
            return f"The archive cannot be synced, as the local store has failed: {error}."
        except Exception as error:
            log.debug("The archive could not be synced.", exc_info=True)
            return f"The archive cannot be synced: {error!r}."
        return None

    def _send(self) -> None:
        with self._sending:
            self._send_at = time.monotonic() + SYNC_EVERY_S * _chance.uniform(0.8, 1)
            began = time.time()
            if (
                not self._folder_seen
            ):  # Later, a missing folder is a lost mount, which must not be papered over.
                self.folder.mkdir(parents=True, exist_ok=True)
                self._folder_seen = True
            self._check_clock()
            self.is_mounted = paths.outlasts_restarts(self.folder)
            unstored = self._unstored()
            if fresh := [call for call in unstored if call.id not in self._spilled]:
                segments.write(self.folder, Batch(fresh))
            self._spilled = {call.id for call in unstored}
            self._archive.send(self._local.store())
            self.synced_at = began

    def _check_clock(self) -> None:
        """Tell the clock when the archive was last written. This must come before our first segment."""
        if not self._clock_checked:
            clock = self._local.clock
            times = (segment.until for segment in segments.listed(self.folder))
            clock.note_earlier(max((at for at in times if at <= math.ceil(clock.started_at)), default=None))
            self._clock_checked = True

    def _trusted_now(self) -> float:
        self._check_clock()
        return self._local.trusted_now(self._settings._retention_s())

    def _take_in(self) -> None:
        store, since = self._local.store(), self._trusted_now() - self._settings._retention_s()
        if not self._horizon_checked:
            # A store that is half empty has room for what a wrong clock or stricter settings made it drop.
            if store.size_bytes() < self._settings._most_bytes() / 2:
                store.lower_horizon(since)
            self._horizon_checked = True
        for left in self._gently(self._archive.restore(store, since)):
            self.left_to_restore = left

    def _tidy(self) -> None:
        settings, now = self._settings, self._trusted_now()
        before = now - settings._retention_s()
        steps = self._archive.tidy(self._local.store(), before, settings._most_bytes(), now)
        for _ in self._gently(steps):
            pass

    def _gently(self, steps: Iterable[T]) -> Iterable[T]:
        """Long work rests for as long as it computes, and does not put off the next segment."""
        computed = time.thread_time()
        for step in steps:
            yield step
            if self._closing.wait(time.thread_time() - computed):
                return
            if time.monotonic() >= self._send_at:
                self._attempt(self._send)
            computed = time.thread_time()
