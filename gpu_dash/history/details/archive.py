"""Copies the `profiles` table to and from its folder in the archive."""

from __future__ import annotations

import zlib
from pathlib import Path
from typing import Any

from ...core.clock import DAY_S
from ...core.text import clip, storable
from ..archive import table_files
from ..database import Database
from . import table
from .table import Row


class ProfileArchive(table_files.TableFiles[Row]):
    def __init__(self, archive_folder: Path) -> None:
        super().__init__(archive_folder, table, "profiles", "profile_files")

    def rewrite_if_due(self, database: Database, before: float, max_history_bytes: float) -> None:
        """Replace the files if they are too many or too large, or hold calls from well before `before`."""
        sizes = self._known_sizes(database)
        if (
            len(sizes) > table_files.MAX_FILES
            or sum(sizes.values()) > table.SHARE_OF_CAP * max_history_bytes
            or any(int(name.partition("-")[0]) < before - DAY_S for name in sizes)
        ):
            table.prune(database, max_history_bytes)
            self._replace(database, sizes)

    def _time_of(self, row: Row) -> float:
        return row.started_at

    def _to_json(self, row: Row) -> dict[str, Any]:
        profile = row.profile_json()
        return row._asdict() | {"profile": profile and profile.decode()}

    def _from_json(self, found: Any) -> Row:
        return Row(
            clip(found["id"]),
            clip(found["function"]),
            clip(found["outcome"]),
            float(found["started_at"]),
            None if found["run_s"] is None else float(found["run_s"]),
            None if found["output"] is None else storable(found["output"]),
            None if found["profile"] is None else zlib.compress(str(found["profile"]).encode()),
        )
