"""Copies the local store and the archive into one temporary store, for commands that must change neither."""

from __future__ import annotations

import contextlib
import itertools
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..errors import GPUDashError
from . import pruning
from .archive.folder import Archive
from .details.archive import ProfileArchive
from .events.archive import EventArchive
from .store import Store


class Snapshot(NamedTuple):
    store: Store
    problems: list[str]
    """A message for each file or folder that could not be read."""


@contextlib.contextmanager
def take(path: Path, folder: Path | None) -> Iterator[Snapshot]:
    """Yield a snapshot of the store at `path` and the archive in `folder`. Only the copy is migrated."""
    if not path.exists() and not (folder is not None and folder.exists()):
        if path.with_stem(f"{path.stem}-emulated").exists():
            raise GPUDashError(
                f"The only history in {path.parent} is the emulator's. Add --emulated to read it."
            )
        no_archive = "no archive is set" if folder is None else f"there is no folder {folder}"
        raise GPUDashError(
            f"There is no history in {path.parent}, and {no_archive}. Run the app once, and then this "
            "command in the app's folder, or give --home or --archive."
        )
    problems: list[str] = []
    with tempfile.TemporaryDirectory(prefix="gpu-dash-") as scratch:
        try:
            store = _open_copy(path, Path(scratch, "copy.sqlite3"))
        except (sqlite3.Error, OSError) as error:
            problems.append(f"{path} cannot be read: {error}.")
            store = Store(Path(scratch, "new.sqlite3"))
        with contextlib.closing(store):
            if folder is not None:
                pruning.allow_restoring(store, since=0)  # The archive may have calls that the store pruned.
                archive = Archive(folder)
                try:
                    for _ in itertools.chain(
                        archive.restore(store, since=0, may_move=False),
                        ProfileArchive(folder).restore(store),
                        EventArchive(folder).restore(store),
                    ):
                        pass
                except OSError as error:
                    problems.append(f"The archive in {folder} cannot be read: {error.strerror}.")
                problems += archive.warnings(include_set_aside=False)
            store.rollups.finish_rebuild()
            yield Snapshot(store, problems)


def _open_copy(path: Path, to: Path) -> Store:
    if path.exists():
        # Even a read-only connection leaves -wal and -shm files behind. An "immutable" connection does not,
        # but it takes no locks, so a write could corrupt its copy. That copy is used only if the store was
        # closed and unchanged before and after copying.
        before = _stamp_if_closed(path)
        if before is not None:
            with contextlib.suppress(sqlite3.Error):
                _back_up(f"{path.as_uri()}?immutable=1", to)
                if _stamp_if_closed(path) == before:
                    return Store(to)
            to.unlink(missing_ok=True)
        _back_up(f"{path.as_uri()}?mode=ro", to)
    return Store(to)


def _stamp_if_closed(path: Path) -> int | None:
    """Return when a store was last written, or None if an app has it open or was killed with it open."""
    has_journal = any(Path(f"{path}{suffix}").exists() for suffix in ("-wal", "-journal"))
    return None if has_journal else path.stat().st_mtime_ns


def _back_up(uri: str, to: Path) -> None:
    with (
        contextlib.closing(sqlite3.connect(uri, uri=True)) as source,
        contextlib.closing(sqlite3.connect(to)) as copy,
    ):
        source.backup(copy)
        (result,) = copy.execute("PRAGMA quick_check(1)").fetchone()
        if result != "ok":
            raise sqlite3.DatabaseError("it is damaged")
