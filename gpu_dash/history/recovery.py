"""Provides a working store even when the disk fails: the file if it can be used, or else one in memory."""

from __future__ import annotations

import contextlib
import logging
import os
import sqlite3
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ..core import clock
from .database import StoreClosed, is_damage
from .retention_clock import clock_for
from .store import Store

RETRY_S = 10.0

log = logging.getLogger("gpu_dash")

T = TypeVar("T")


def retry_if_replaced(action: Callable[[], T]) -> T:
    """Run `action`, and run it once more if its store turns out to be closed or damaged.

    Any thread that asks `LocalStore` for the store may replace it, and so close the one that other threads
    are using. `action` must therefore ask for the store itself.
    """
    try:
        return action()
    except sqlite3.Error as error:
        if not (isinstance(error, StoreClosed) or is_damage(error)):
            raise
    return action()


class LocalStore:
    """Opens the store's file, replaces it if it is damaged or deleted, and retries if it cannot be opened."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.retention_clock = clock_for(path)
        self.on_disk = False
        self.problem: str | None = None
        """Why history is not reaching the disk right now."""
        self.set_aside: list[str] = []
        """The names of the damaged stores in the home folder, oldest first."""
        self._store: Store | None = None
        self._file_id: tuple[int, int] | None = None
        self._retry_at = 0.0
        self._lock = threading.Lock()

    def store(self) -> Store:
        with self._lock:
            if self.on_disk and self._store is not None:
                if self._store.damage is None and self._current_file_id() == self._file_id:
                    return self._store
                self._replace(self._store)
            if self._store is None or clock.now() >= self._retry_at:
                self._retry_at = clock.now() + RETRY_S
                self._store = self._open(self._store)
            return self._store

    def trusted_now(self, retention_s: float) -> float:
        """Return the current time by the `RetentionClock`, which decides what history has expired."""
        self.retention_clock.note_earlier(self.store().newest_before(self.retention_clock.started_at))
        return self.retention_clock.now(retention_s)

    def close(self) -> None:
        with self._lock:
            if self._store is not None:
                self._store.close()
            self._store, self.on_disk = None, False

    def set_problem(self, problem: str | None) -> None:
        """Set `problem`, and log it if it is new."""
        if problem is not None and problem != self.problem:
            log.warning("%s", problem)
        self.problem = problem

    def _current_file_id(self) -> tuple[int, int] | None:
        try:
            status = self.path.stat()
        except OSError:
            return None
        return status.st_dev, status.st_ino

    def _replace(self, old: Store) -> None:
        """Close a store whose file is damaged, or has been deleted or moved by someone else.

        The rows of a deleted file can still be read, so they are copied to a store in memory.
        """
        self._store, self.on_disk, self._retry_at = None, False, 0
        if old.damage is not None:
            with contextlib.suppress(OSError):
                self._move_aside(old.damage)
        else:
            with contextlib.suppress(sqlite3.Error):
                rescued = Store(None)
                old.move_into(rescued)
                self._store = rescued
        old.close()

    def _open(self, in_memory: Store | None) -> Store:
        try:
            with contextlib.ExitStack() as on_failure:
                store = self._open_file()
                on_failure.callback(store.close)
                if in_memory is not None:
                    in_memory.move_into(store)
                on_failure.pop_all()
        except (sqlite3.Error, OSError) as error:
            self.set_problem(
                f"{self.path} cannot be opened: {error}. It is left as it is, and history is kept in memory "
                "until it can be. GPU_DASH_HOME chooses another folder."
            )
            return in_memory or Store(None)
        self.on_disk, self._file_id, self.problem = True, self._current_file_id(), None
        self.set_aside = sorted(
            path.name for path in self.path.parent.glob(f"{self.path.stem}.damaged-*.sqlite3")
        )
        return store

    def _open_file(self) -> Store:
        self._file_id = self._current_file_id()
        try:
            return Store(self.path)
        except sqlite3.Error as error:
            if not is_damage(error):
                raise
            self._move_aside(str(error))
        return Store(self.path)

    def _move_aside(self, why: str) -> None:
        if self._file_id is None or self._current_file_id() != self._file_id:
            return  # Another process has already moved it.
        mark = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{os.urandom(2).hex()}"
        aside = self.path.with_name(f"{self.path.stem}.damaged-{mark}.sqlite3")
        for suffix in ("-wal", "-shm", ""):
            with contextlib.suppress(FileNotFoundError):
                os.rename(f"{self.path}{suffix}", f"{aside}{suffix}")
        log.warning(
            "%s is damaged (%s). It is now %s, and a new one has been started.", self.path, why, aside.name
        )
