"""Sorts calls into kinds, which have the same function, outcome, source, error type, place and cause.

The table `kinds` gives each kind a small number, which is stored in `calls.kind`. The indexes of `calls`
begin with that number. Every filter of the dashboard is a set of kinds, so a rare one is found at once.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from ..core.source_files import is_library_file
from ..core.tracebacks import LED_TO
from .database import Database
from .rows import StoredCall
from .selection import Selection

_FRAME = re.compile(r'^  File "(.*)", line (\d+), in (.*)$', re.MULTILINE)


class Kind(NamedTuple):
    function: str
    outcome: str
    error_type: str
    place: str
    source: str
    cause: str = ""

    def group_key(self) -> str:
        """Return the key of the failure group: a short hash of the first four fields and of any cause."""
        fields = (*self[:4], self.cause) if self.cause else self[:4]
        return hashlib.sha256(json.dumps(fields).encode()).hexdigest()[:12]


def kind_of(call: StoredCall) -> Kind:
    return Kind(
        call.function, call.outcome, call.error_type or "", error_place(call), call.source, call.cause or ""
    )


def group_key(call: StoredCall) -> str:
    return kind_of(call).group_key()


def error_place(call: StoredCall) -> str:
    """Return the innermost line of the app's own code in a call's traceback, or "" if there is none.

    A cancelled call gets "", because the line that it was on has nothing to do with the cause. A
    `gr.Error` gets the line of the error that led to it, because one `except` often passes on every error.
    """
    if not call.traceback or call.outcome in ("ok", "cancelled"):
        return ""
    causes = call.traceback.rpartition(LED_TO)[0] if call.error_type == "Error" else ""
    frames = _app_frames(causes) or _app_frames(call.traceback) or _FRAME.findall(call.traceback)
    return "{}:{} in {}".format(*frames[-1]) if frames else ""


def _app_frames(traceback: str) -> list[tuple[str, str, str]]:
    return [frame for frame in _FRAME.findall(traceback) if not is_library_file(frame[0])]


def number_kinds(database: Database, kinds: Sequence[Kind]) -> list[int]:
    """Return the number of each of `kinds`, and store those that are new. Call this inside a transaction."""
    keys = {kind: f"{kind.group_key()} {json.dumps(kind.source)}" for kind in set(kinds)}
    stored = "kinds WHERE key IN (SELECT value FROM json_each(:keys))"
    numbers = dict(database.table("key, number", stored, keys=json.dumps([*keys.values()])))
    if new := sorted((key, *kind) for kind, key in keys.items() if key not in numbers):
        database.insert(f"INSERT INTO kinds (key, {', '.join(Kind._fields)})", new)
        numbers = dict(database.table("key, number", stored, keys=json.dumps([*keys.values()])))
    return [numbers[keys[kind]] for kind in kinds]


def selected_kinds(database: Database, selection: Selection, group: str | None = None) -> dict[int, Kind]:
    """Return the stored kinds that pass the selection's filters and belong to `group`, by number."""
    condition, parameters = selection.filters_as_sql()
    rows = database.table(
        f"number, {', '.join(Kind._fields)}",
        f"kinds WHERE {condition} AND (:group IS NULL OR substr(key, 1, 12) = :group)",
        group=group,
        **parameters,
    )
    return {row[0]: Kind._make(row[1:]) for row in rows}
