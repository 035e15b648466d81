"""Copies the `events` table to and from its folder in the archive."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from ...core.text import clip, storable
from ..archive import table_files
from ..database import Database
from . import table
from .table import Event


class EventArchive(table_files.TableFiles[Event]):
    def __init__(self, archive_folder: Path) -> None:
        super().__init__(archive_folder, table, "events", "event_files")

    def rewrite_if_due(self, database: Database) -> None:
        if len(sizes := self._known_sizes(database)) > table_files.MAX_FILES:
            self._replace(database, sizes)

    def _time_of(self, row: Event) -> float:
        return row.until

    def _to_json(self, row: Event) -> dict[str, Any]:
        return row._asdict()

    def _from_json(self, found: Any) -> Event:
        at, until = float(found["at"]), float(found["until"])
        if not (math.isfinite(at) and math.isfinite(until)):
            raise ValueError("an event has no time")
        data = storable(found["data"])
        return Event(clip(found["kind"]), clip(found["key"]), at, until, data)
