"""Syncs the store and the archive on a thread of its own, so that a slow bucket delays nothing else."""

from __future__ import annotations

import logging
import math
import random
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from ...config.settings import Settings
from ...core import clock
from .. import paths, pruning
from ..details import input_files, table
from ..details.archive import ProfileArchive
from ..events.archive import EventArchive
from ..recovery import LocalStore, retry_if_replaced
from ..rows import Batch, StoredCall
from . import segments
from .folder import Archive

SYNC_EVERY_S = 50.0
"""The longest time between two syncs. It is under a minute, to leave time for the writing."""
_jitter = random.Random()
"""Randomizes the time between syncs. Replicas that synced together would keep merging the same segments."""

log = logging.getLogger("gpu_dash")


class Archiver:
    """Sends new rows to the archive, restores the rows that the store lacks, and prunes the archive.

    `unstored` returns the calls that could not be written to the local store. They are archived too.
    """

    def __init__(
        self, folder: Path, settings: Settings, local: LocalStore, unstored: Callable[[], list[StoredCall]]
    ) -> None:
        self.folder = folder
        self.synced_at: float | None = None
        """The Unix time at which the archive last had every row."""
        self.problem: str | None = None
        self.warnings: list[str] = []
        self.left_to_restore = 0
        self.is_mounted = True
        self.restored = threading.Event()
        """Set once the first sync has ended, even if it failed."""
        self.has_read_all = False
        """Whether a restore has run to its end, so that the store has the archive's older calls."""
        self.has_read_events = False
        self._archive = Archive(folder)
        self._profiles, self._events = ProfileArchive(folder), EventArchive(folder)
        self._local_inputs, self._inputs = paths.inputs_beside(local.path), folder / paths.INPUTS
        self._settings = settings
        self._local = local
        self._unstored = unstored
        self._unstored_ids_sent: set[str] = set()
        self._folder_made = False
        self._clock_checked = False
        self._room_checked = False
        self._send_at = 0.0
        self._send_lock = threading.Lock()
        self._closing = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, name="gpu-dash-archive", daemon=True).start()

    def close(self) -> None:
        self._closing.set()

    def _run(self) -> None:
        while not self._closing.is_set():
            self.sync()
            clock.wait(self._closing, self._send_at - clock.now())

    def sync(self) -> None:
        # Each step runs even if the one before it failed, because pruning is what frees a full archive.
        problems = [self._attempt(step) for step in (self._send, self._restore, self._prune_and_merge)]
        problem = next(filter(None, problems), None)
        self.left_to_restore = 0
        warnings = self._archive.warnings()
        for message in [problem, *warnings]:
            if (
                message is not None
                and message not in [self.problem, *self.warnings]
                and not self._closing.is_set()
            ):
                log.warning("%s", message)
        self.problem, self.warnings = problem, warnings
        self.restored.set()

    def send_now(self) -> str | None:
        """Send the new rows, and return what went wrong, if anything did."""
        if problem := self._attempt(self._send):
            log.warning("%s", problem)
        return problem

    def _attempt(self, step: Callable[[], None]) -> str | None:
        try:
            retry_if_replaced(step)
        except OSError as error:
            return f"The archive in {self.folder} cannot be used: {error.strerror or error}."
        except sqlite3.Error as error:
            return f"The archive cannot be synced, as the local store has failed: {error}."
        except Exception as error:
            log.debug("The archive could not be synced.", exc_info=True)
            return f"The archive cannot be synced: {error!r}."
        return None

    def _send(self) -> None:
        with self._send_lock:
            self._send_at = clock.now() + SYNC_EVERY_S * _jitter.uniform(0.8, 1)
            began = time.time()
            # The folder is made only once. If it is missing later, the mount is lost, and we report that.
            if not self._folder_made:
                self.folder.mkdir(parents=True, exist_ok=True)
                self._folder_made = True
            self._check_clock()
            self.is_mounted = paths.outlasts_restarts(self.folder)
            unstored = self._unstored()
            if unsent := [call for call in unstored if call.id not in self._unstored_ids_sent]:
                segments.write(self.folder, Batch(unsent))
            self._unstored_ids_sent = {call.id for call in unstored}
            self._archive.send(self._local.store())
            self._events.send(self._local.store())
            self._profiles.send(self._local.store())
            input_files.copy_new(self._local_inputs, self._inputs, self._settings._max_history_bytes())
            self.synced_at = began

    def _check_clock(self) -> None:
        """Tell the `RetentionClock` when the archive was last written before this process started."""
        if not self._clock_checked:
            started_at = math.ceil(self._local.retention_clock.started_at)
            times = (segment.until for segment in segments.list_folder(self.folder))
            self._local.retention_clock.note_earlier(max((t for t in times if t <= started_at), default=None))
            self._clock_checked = True

    def _trusted_now(self) -> float:
        self._check_clock()
        return self._local.trusted_now(self._settings._retention_s())

    def _restore(self) -> None:
        store, since = self._local.store(), self._trusted_now() - self._settings._retention_s()
        if not self._room_checked:
            # A wrong clock or stricter settings may have pruned calls. Restore them if the store is under
            # half of its size cap.
            if store.size_bytes() < self._settings._max_history_bytes() / 2:
                pruning.allow_restoring(store, since)
            self._room_checked = True
        self._run_with_pauses(self._events.restore(store))
        self.has_read_events = True
        self._run_with_pauses(map(self._note_left, self._archive.restore(store, since)))
        self.has_read_all = self.has_read_all or not self._closing.is_set()
        self._run_with_pauses(self._profiles.restore(store))

    def _note_left(self, segments_left: int) -> None:
        self.left_to_restore = segments_left

    def _prune_and_merge(self) -> None:
        settings, now = self._settings, self._trusted_now()
        before, max_bytes = now - settings._retention_s(), settings._max_history_bytes()
        store = self._local.store()
        detail_bytes = input_files.prune(self._inputs, before, max_bytes)
        detail_bytes += min(self._profiles.size_bytes(), int(table.SHARE_OF_CAP * max_bytes))
        self._run_with_pauses(self._archive.prune_and_merge(store, before, max_bytes - detail_bytes, now))
        # A store in memory has a lower cap, so it may lack profiles that the archive should keep.
        if self._local.on_disk and not self._closing.is_set():
            with self._send_lock:
                self._profiles.rewrite_if_due(store, before, max_bytes)
                self._events.rewrite_if_due(store)

    def _run_with_pauses(self, steps: Iterable[object]) -> None:
        """After each step, pause for the CPU time that it took, and send new rows if they are due."""
        cpu_s = time.thread_time()
        for _ in steps:
            if clock.wait(self._closing, time.thread_time() - cpu_s):
                return
            if clock.now() >= self._send_at:
                self._attempt(self._send)
            cpu_s = time.thread_time()
