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

from ...core.clock import DAY_S
from ...core.source_files import without_folder
from ...history import Store, StoredCall, call_table
from ...history.kinds import error_place
from ...history.selection import NOT_FAULTS
from . import timeline

_FIRST_OF_KINDS = """calls WHERE rowid IN (
    SELECT (SELECT rowid FROM calls WHERE kind = number {only} ORDER BY started_at LIMIT 1) FROM kinds
    WHERE json_array(function, outcome, error_type, cause) IN (SELECT json(value) FROM json_each(:alike))
)"""
_IN_DEPLOY = f"AND deploy = :deploy AND started_at BETWEEN :at - {DAY_S} AND :at + {DAY_S}"
_EDITED_LIKENESS, _EDITED_IN_PLACE_LIKENESS = 0.8, 0.5
"""How much of a line's text an edit keeps, if the line has moved and if it has not."""
_PLACE = re.compile(r"(.*):(\d+) in (.*)")


class _Fault(NamedTuple):
    where: tuple[str, ...]
    source: str
    """The text of the line. It is empty for a limit, which can stop a call on any line."""

    @property
    def identity(self) -> str:
        return hashlib.sha256(json.dumps(self).encode()).hexdigest()[:12]


def identity(call: StoredCall) -> str:
    """Return a short hash of how a call failed."""
    return _fault(call).identity


def _fault(call: StoredCall) -> _Fault:
    if call.outcome != "error" or not (place := _PLACE.fullmatch(error_place(call))):
        return _Fault(_without_place(call), "")
    file, number, name = place.groups()
    after_frame = (call.traceback or "").rpartition(f'"{file}", line {number}, in {name}\n')[2]
    source = after_frame.partition("\n")[0] if after_frame.startswith("    ") else ""
    return _Fault((*_without_place(call), without_folder(file), name), source.strip())


def first_calls(store: Store, failed: Iterable[StoredCall]) -> dict[str, StoredCall]:
    """Return the oldest stored call that failed as each of these did, by `identity`.

    A failure on a line that was edited counts as the one on the line before the edit.
    """
    calls = list(failed)
    calls += _first_of_kinds(store, calls) if calls else []
    own: dict[_Fault, StoredCall] = {}
    firsts: dict[_Fault, StoredCall] = {}
    for call in sorted(calls, key=lambda call: call.started_at):
        if (fault := _fault(call)) not in own:
            alike = (old for old in own if old.where == fault.where)
            firsts[fault] = next((firsts[old] for old in alike if _was_edited(store, own[old], call)), call)
            own[fault] = call
    return {fault.identity: call for fault, call in firsts.items()}


def _first_of_kinds(
    store: Store, calls: list[StoredCall], only: str = "", **values: object
) -> list[StoredCall]:
    alike = json.dumps(list({_without_place(call) for call in calls}), ensure_ascii=False)
    return call_table.select(store, _FIRST_OF_KINDS.format(only=only), alike=alike, **values)


def _was_edited(store: Store, old: StoredCall, new: StoredCall) -> bool:
    """Return whether the two lines are much alike, and the old one does not fail in the new one's deploy."""
    likeness = difflib.SequenceMatcher(None, _fault(old).source[:200], _fault(new).source[:200]).ratio()
    least = _EDITED_IN_PLACE_LIKENESS if error_place(old) == error_place(new) else _EDITED_LIKENESS
    if old.deploy == new.deploy or likeness < least:
        return False
    beside = _first_of_kinds(store, [new], _IN_DEPLOY, deploy=new.deploy, at=new.started_at)
    return _fault(old) not in map(_fault, beside)


def began_in(store: Store, failed: Iterable[StoredCall]) -> dict[str, timeline.Mention]:
    """Return the deploy in which each call's fault began, by the call's id, if that deploy is stored."""
    faults = [call for call in failed if call.outcome not in NOT_FAULTS]
    if not (deploys := timeline.read(store) if faults else []):
        return {}
    firsts, found = first_calls(store, faults), {}
    for call in faults:
        first = firsts[identity(call)]
        if (deploy := timeline.find(deploys, first.deploy, first.started_at)) is not None:
            found[call.id] = timeline.Mention(deploy.id, deploy.key, deploy.summary, deploy.previous is None)
    return found


def _without_place(call: StoredCall) -> tuple[str, str, str, str]:
    return call.function, call.outcome, call.error_type or "", call.cause or ""
