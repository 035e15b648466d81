"""Reads the calls on both sides of a deploy, and reports what the deploy did to each function."""

from __future__ import annotations

import collections
import difflib
import json
from functools import cached_property
from typing import Any, NamedTuple

from ...core.profile import Frame
from ...history import Store, StoredCall, call_table
from ...history.details import table as profiles
from ...history.kinds import error_place
from ..explain.functions import profiled_calls
from ..explain.lines import time_by_line
from . import changes, origins
from .comparison import MIN_CALLS, NOT_COMPARED, Comparison, Measure, NewFailure, compare
from .timeline import Deploy

CALLS_BEFORE, CALLS_AFTER = 300, 200
"""A function's last calls before a deploy are compared with its first calls after it."""
_MAX_FUNCTIONS = 50
_MAX_CALLS_SEARCHED = 5000
_MIN_PROFILES = 3
_MAX_DEPLOYS_BACK = 10


class Regression(NamedTuple):
    function: str
    kind: str
    reason: str
    """A sentence that has no error text."""


class GrownLine(NamedTuple):
    frame: Frame
    before_s: float
    after_s: float


class Baseline(NamedTuple):
    """The deploy with which a function's calls are compared."""

    deploy: Deploy
    calls: list[StoredCall]
    replaced_by: Deploy


class Report:
    def __init__(self, deploy: Deploy) -> None:
        self.deploy, self._store = deploy, deploy.store
        self._baselines: dict[str, Baseline] = {}

    @cached_property
    def functions(self) -> list[Comparison]:
        """The comparison of each function that has a call in the deploy. Those that regressed come first."""
        found = filter(None, map(self._compare, _functions_called(self._store, self.deploy)))
        return sorted(found, key=lambda each: (not each.regressions, -each.calls_after, each.function))

    @property
    def regressions(self) -> list[Regression]:
        return [
            Regression(each.function, kind, _reason(each, kind) + self._about_baseline(each.function))
            for each in self.functions
            for kind in each.regressions
        ]

    @property
    def regressions_if_known(self) -> list[Regression] | None:
        """The regressions, or `None` if there is none and no function has enough calls to tell."""
        return self.regressions or ([] if any(each.has_enough_calls for each in self.functions) else None)

    def baseline(self, function: str) -> Baseline:
        """Return the baseline of one of `functions`."""
        return self._baselines[function]

    def _about_baseline(self, function: str) -> str:
        if (earlier := self.baseline(function).deploy) is self.deploy.previous:
            return ""
        since = self.deploy.changes_since(earlier)
        return f" That is against deploy {earlier.id}, the last with enough calls." + (
            f" Since then: {changes.summarize(since)}." if since else ""
        )

    def _compare(self, function: str) -> Comparison | None:
        deploy = self.deploy
        if deploy.previous is None or not (after := _calls(deploy, function, CALLS_AFTER, "ASC")):
            return None
        baseline = self._baselines[function] = _find_baseline(deploy, deploy.previous, function)
        firsts = origins.first_calls(self._store, (call for call in after if call.outcome != "ok"))
        new = {
            key
            for key, call in firsts.items()
            if call.deploy not in baseline.deploy.ids and call.started_at >= baseline.replaced_by.started_at
        }
        return compare(
            baseline.calls, after, new, changes.has_same_code(deploy.changes_since(baseline.deploy))
        )

    def grown_line(self, comparison: Comparison) -> GrownLine | None:
        """Return the line of a slower function whose time grew the most, if both sides have profiles.

        Each line's share of the profiles is applied to the run time at equal inputs, so it is an estimate.
        """
        run, previous = comparison.run_s, self.baseline(comparison.function).deploy
        if run.verdict != "worse" or run.before is None or run.after is None:
            return None
        before, after = (_line_shares(each, comparison.function) for each in (previous, self.deploy))
        if not (before and after):
            return None
        earlier = _earlier_shares(before, after)
        lines = (
            GrownLine(frame, earlier[frame] * run.before, share * run.after) for frame, share in after.items()
        )
        line = max(lines, key=lambda line: line.after_s - line.before_s)
        return line if line.after_s > line.before_s else None

    def as_json(self) -> dict[str, Any]:
        deploy = self.deploy
        return {
            "id": deploy.id,
            "started_at": deploy.started_at,
            "starts": deploy.starts,
            "commit": deploy.facts.get("commit"),
            "summary": deploy.summary,
            "changes": [change._asdict() for change in deploy.changes],
            "regressions": [regression._asdict() for regression in self.regressions],
            "functions": [self._function_as_json(each) for each in self.functions],
        }

    def _function_as_json(self, comparison: Comparison) -> dict[str, Any]:
        fields, grown = comparison._asdict(), self.grown_line(comparison)
        fields |= {name: value._asdict() for name, value in fields.items() if isinstance(value, Measure)}
        fields["new_failures"] = [*map(_failure_as_json, comparison.new_failures)]
        fields["compared_with"] = self.baseline(comparison.function).deploy.id
        return fields | {"grown_line": grown and _line_as_json(grown)}


def _line_as_json(grown: GrownLine) -> dict[str, Any]:
    place = {"file": grown.frame.file, "line": grown.frame.line, "source": grown.frame.source}
    return place | {"before_s": grown.before_s, "after_s": grown.after_s}


def _failure_as_json(failure: NewFailure) -> dict[str, Any]:
    call = failure.first
    fields = {"outcome": call.outcome, "error_type": call.error_type, "cause": call.cause}
    return fields | {"place": error_place(call) or None, "calls": failure.calls, "first_call": call.id}


def describe_failure(call: StoredCall) -> str:
    """Return how a call failed, in words that hold no error text."""
    return call.outcome.replace("_", " ") + (f", {call.cause}" if call.cause else "")


def _reason(comparison: Comparison, kind: str) -> str:
    name, failures = comparison.function, comparison.failures
    if kind == "new_failure":
        failure = next(failure for failure in comparison.new_failures if failure.is_regression)
        share = f"{failure.calls:,} of its first {comparison.calls_after:,} calls"
        return f"{name} fails in a new way ({describe_failure(failure.first)}) in {share}."
    if kind == "more_failures":
        after, before = (f"{100 * (share or 0):.0f} %" for share in (failures.after, failures.before))
        return f"{name} fails in {after} of its calls at equal inputs, up from {before}."
    measure, words, unit = {
        "slower": (comparison.run_s, "is slower", "{:.3g} s"),
        "more_memory": (comparison.memory_mb, "uses more memory", "{:,.0f} MB"),
    }[kind]
    after, before = map(unit.format, (measure.after, measure.before))
    return f"{name} {words} at equal inputs: {after}, up from {before}."


def _functions_called(store: Store, deploy: Deploy) -> list[str]:
    called = (
        "(SELECT DISTINCT function FROM kinds) AS named WHERE (SELECT min(started_at) FROM calls"
        " WHERE function = named.function AND started_at >= :since) < :until"
    )
    rows = store.table("function", called, since=deploy.started_at, until=_end_of_calls(deploy))
    return sorted(name for (name,) in rows)[:_MAX_FUNCTIONS]


def _find_baseline(deploy: Deploy, previous: Deploy, function: str) -> Baseline:
    """Return the last deploy in which a function had enough calls, or else the previous one.

    Otherwise two quick pushes would hide what the first one broke.
    """
    later = deploy
    for _ in range(_MAX_DEPLOYS_BACK):
        if (earlier := later.previous) is None:
            break
        calls = [] if earlier.id in deploy.ids else _calls(earlier, function, CALLS_BEFORE, "DESC")
        if len(calls) >= MIN_CALLS:
            return Baseline(earlier, calls, later)
        later = earlier
    return Baseline(previous, _calls(previous, function, CALLS_BEFORE, "DESC"), deploy)


def _end_of_calls(deploy: Deploy) -> float:
    """Return the time before which a deploy's calls are read. It may serve on while the next one starts."""
    return min(deploy.returned_at, deploy.replaced_at + 600)


def _calls(deploy: Deploy, function: str, limit: int, order: str) -> list[StoredCall]:
    """Return a function's first ("ASC") or last ("DESC") calls in a deploy, oldest first."""
    nearest = (
        "SELECT * FROM calls INDEXED BY calls_by_function WHERE function = :function AND started_at >= :since"
        f" AND started_at < :until ORDER BY started_at {order} LIMIT {_MAX_CALLS_SEARCHED}"
    )
    compared = (
        f"(SELECT * FROM ({nearest}) WHERE deploy IN (SELECT value FROM json_each(:ids))"
        " AND fallback_reason IS NULL AND outcome NOT IN (SELECT value FROM json_each(:left_out))"
        f" LIMIT {limit})"
    )
    calls = call_table.select(
        deploy.store,
        compared,
        function=function,
        since=deploy.started_at,
        until=_end_of_calls(deploy),
        ids=json.dumps(deploy.ids),
        left_out=json.dumps(NOT_COMPARED),
    )
    return sorted(calls, key=lambda call: call.started_at)


def _line_shares(deploy: Deploy, function: str) -> dict[Frame, float]:
    """Return each line's mean share of the run time, in a deploy's last profiled calls that succeeded."""
    ids = [call.id for call in _calls(deploy, function, CALLS_AFTER, "DESC") if call.outcome == "ok"]
    calls = profiled_calls(profiles.by_id(deploy.store, ids)[: profiles.LAST_PER_DEPLOY])
    shares: dict[Frame, float] = collections.defaultdict(float)
    for call in calls if len(calls) >= _MIN_PROFILES else ():
        for line in time_by_line([call.profile]):
            shares[line.frame] += line.seconds / call.run_s / len(calls)
    return shares


def _earlier_shares(before: dict[Frame, float], after: dict[Frame, float]) -> dict[Frame, float]:
    """Return the share that each of the later lines had before. A line may have moved, or been edited."""
    shares, unmatched = dict.fromkeys(after, 0.0), dict(before)
    for cutoff in (1, 0.6):
        for frame in (frame for frame in after if not shares[frame]):
            alike = {old: _likeness(old, frame) for old in unmatched if old.name == frame.name}
            best = max(alike, key=lambda old: (alike[old], -abs(old.line - frame.line)), default=None)
            if best is not None and alike[best] >= cutoff:
                shares[frame] = unmatched.pop(best)
    return shares


def _likeness(old: Frame, new: Frame) -> float:
    return difflib.SequenceMatcher(None, old.source, new.source).ratio()
