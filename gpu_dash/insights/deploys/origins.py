"""Finds the call and the deploy in which a failure first happened.

A failure group has a line number, and so an edit above that line starts a new group. A failure's identity has
the line's text in place of its number, and stays the same from one deploy to the next.
"""

from __future__ import annotations

import difflib
import hashlib
import json
import re
from collections.abc import Iterable
from typing import NamedTuple

from ...history import Store, StoredCall, call_table
from ...history.kinds import error_place
from ...history.selection import NOT_FAULTS
from . import timeline

_ENDS_OF_KINDS = """calls WHERE rowid IN (
    WITH alike AS (
        SELECT number FROM kinds
        WHERE json_array(function, outcome, error_type, cause) IN (SELECT json(value) FROM json_each(:alike))
    )
    SELECT (SELECT rowid FROM calls WHERE kind = number ORDER BY started_at LIMIT 1) FROM alike
    UNION SELECT (SELECT rowid FROM calls WHERE kind = number ORDER BY started_at DESC LIMIT 1) FROM alike
)"""
_EDITED_LIKENESS = 0.85
_PLACE = re.compile(r"(.*):(\d+) in (.*)")


class _Fault(NamedTuple):
    where: tuple[str, ...]
    source: str
    """The text of the line. It is empty for a limit, which can stop a call on any line."""

    @property
    def identity(self) -> str:
        return hashlib.sha256(json.dumps(self).encode()).hexdigest()[:12]

    def is_like(self, other: _Fault) -> bool:
        return (
            self.where == other.where
            and difflib.SequenceMatcher(None, self.source[:200], other.source[:200]).ratio()
            >= _EDITED_LIKENESS
        )


def identity(call: StoredCall) -> str:
    """Return a short hash of how a call failed."""
    return _fault(call).identity


def _fault(call: StoredCall) -> _Fault:
    if call.outcome != "error" or not (place := _PLACE.fullmatch(error_place(call))):
        return _Fault(_without_place(call), "")
    file, number, name = place.groups()
    after_frame = (call.traceback or "").rpartition(f'"{file}", line {number}, in {name}\n')[2]
    source = after_frame.partition("\n")[0] if after_frame.startswith("    ") else ""
    return _Fault((*_without_place(call), re.split(r"[/\\]", file)[-1], name), source.strip())


def first_calls(store: Store, failed: Iterable[StoredCall]) -> dict[str, StoredCall]:
    """Return the oldest stored call that failed as each of these did, by `identity`.

    If a failure stopped before a deploy, and one on a line with nearly its text began, that line was edited.
    """
    calls = list(failed)
    alike = json.dumps(list({_without_place(call) for call in calls}), ensure_ascii=False)
    calls += call_table.select(store, _ENDS_OF_KINDS, alike=alike) if calls else []
    oldest_first = [(_fault(call), call) for call in sorted(calls, key=lambda call: call.started_at)]
    lasts, firsts = dict(oldest_first), dict[_Fault, StoredCall]()
    for fault, call in oldest_first:
        if fault not in firsts:
            ended = (
                old
                for old in firsts
                if lasts[old].started_at < call.started_at and lasts[old].deploy != call.deploy
            )
            firsts[fault] = next((firsts[old] for old in ended if fault.is_like(old)), call)
    return {fault.identity: call for fault, call in firsts.items()}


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
