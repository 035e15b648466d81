"""Finds the call and the deploy in which a failure first happened.

A failure group has a line number, and so an edit above that line starts a new group. A failure's identity has
the line's text in place of its number, and stays the same from one deploy to the next.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable

from ...history import Store, StoredCall, call_table
from ...history.kinds import error_place
from ...history.selection import NOT_FAULTS
from . import timeline

_FIRST_OF_KINDS = """calls WHERE rowid IN (
    SELECT (SELECT rowid FROM calls WHERE kind = number ORDER BY started_at LIMIT 1) FROM kinds
    WHERE json_array(function, outcome, error_type, cause) IN (SELECT json(value) FROM json_each(:alike))
)"""
_PLACE = re.compile(r"(.*):(\d+) in (.*)")


def identity(call: StoredCall) -> str:
    """Return a short hash of how a call failed. A limit can stop a call on any line, so there none counts."""
    line: tuple[str, ...] = ()
    if call.outcome == "error" and (place := _PLACE.fullmatch(error_place(call))):
        file, number, name = place.groups()
        after_frame = (call.traceback or "").rpartition(f'"{file}", line {number}, in {name}\n')[2]
        source = after_frame.partition("\n")[0] if after_frame.startswith("    ") else ""
        line = re.split(r"[/\\]", file)[-1], name, source.strip()
    return hashlib.sha256(json.dumps([*_without_place(call), *line]).encode()).hexdigest()[:12]


def first_calls(store: Store, failed: Iterable[StoredCall]) -> dict[str, StoredCall]:
    """Return the oldest stored call that failed as each of these did, by `identity`."""
    calls = list(failed)
    alike = json.dumps(list({_without_place(call) for call in calls}), ensure_ascii=False)
    calls += call_table.select(store, _FIRST_OF_KINDS, alike=alike) if calls else []
    return {identity(call): call for call in sorted(calls, key=lambda call: -call.started_at)}


def began_in(store: Store, failed: Iterable[StoredCall]) -> dict[str, timeline.Mention]:
    """Return the deploy in which each call's fault began, by the call's id, if that deploy is stored."""
    faults = [call for call in failed if call.outcome not in NOT_FAULTS]
    if not (deploys := timeline.read(store) if faults else []):
        return {}
    firsts, found = first_calls(store, faults), {}
    for call in faults:
        first = firsts[identity(call)]
        if (deploy := timeline.find(deploys, first.deploy, first.started_at)) is not None:
            found[call.id] = timeline.Mention(deploy.id, deploy.key, deploy.summary)
    return found


def _without_place(call: StoredCall) -> tuple[str, str, str, str]:
    return call.function, call.outcome, call.error_type or "", call.cause or ""
