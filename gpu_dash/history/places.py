"""Where history is kept. The emulator's is kept apart, as its times are not a GPU's."""

from __future__ import annotations

from pathlib import Path

from ..settings import Settings


def of(settings: Settings, emulated: bool) -> tuple[Path, Path | None]:
    """The local store's file, and the archive's folder if there is one."""
    if emulated:
        return (
            settings.home / "history-emulated.sqlite3",
            settings.archive_dir and settings.archive_dir / "emulated",
        )
    return settings.home / "history.sqlite3", settings.archive_dir
