"""Says where history is kept. The emulator's history is separate, because its timings are not ZeroGPU's."""

from __future__ import annotations

import os
from pathlib import Path

from ..config.settings import Settings
from ..core import environment

INPUTS = "inputs"


def store_and_archive(settings: Settings, emulated: bool) -> tuple[Path, Path | None]:
    """Return the local store's file, and the archive's folder if there is one."""
    if (scratch := environment.replay_folder()) is not None:
        return Path(scratch, "history.sqlite3"), None
    if emulated:
        return (
            settings.home / "history-emulated.sqlite3",
            settings.archive_dir and settings.archive_dir / "emulated",
        )
    return settings.home / "history.sqlite3", settings.archive_dir


def inputs_folders(settings: Settings, emulated: bool) -> list[Path]:
    """Return the folders with the arguments of failed calls: the local one, and then any in the archive."""
    store, archive = store_and_archive(settings, emulated)
    return [inputs_beside(store), *([] if archive is None else [archive / INPUTS])]


def inputs_beside(store: Path) -> Path:
    return store.with_name(store.stem.replace("history", INPUTS))


def outlasts_restarts(folder: Path) -> bool:
    """Return whether a folder survives a restart. On a Space, only a folder on a mounted volume does."""
    return not environment.is_space() or folder.stat().st_dev != os.stat("/").st_dev


def is_durable(settings: Settings) -> bool:
    """Return whether the history will survive a restart."""
    folder = settings.archive_dir
    if folder is None or not folder.exists():
        return not environment.is_space()
    return outlasts_restarts(folder)
