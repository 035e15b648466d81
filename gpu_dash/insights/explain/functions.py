"""Merges the profiles of one function's calls, and compares its slow calls with its typical ones."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from ...core.profile import Frame, Profile
from ...history import Store
from ...history.details import table
from ...history.selection import Selection
from .lines import time_by_line

_MERGED_CALLS = 100
MIN_COMPARED_CALLS = 5


class ProfiledCall(NamedTuple):
    id: str
    outcome: str
    started_at: float
    run_s: float
    profile: Profile


class Calls(NamedTuple):
    """Some of a function's calls, with their profiles."""

    calls: list[ProfiledCall]

    @property
    def profiles(self) -> list[Profile]:
        return [call.profile for call in self.calls]

    @property
    def mean_s(self) -> float:
        return statistics.fmean(call.run_s for call in self.calls)


class LineChange(NamedTuple):
    frame: Frame
    typical_s: float
    slow_s: float


class Comparison(NamedTuple):
    typical: Calls
    """The middle half of the successful calls, by run time."""
    slow: Calls
    """The slowest tenth, the slowest first."""
    lines: list[LineChange]
    """The lines of either kind of call. The line that grows the most in a slow call comes first."""


class FunctionProfile(NamedTuple):
    latest: Calls
    comparison: Comparison | None
    has_older_calls: bool
    """Whether `latest` reaches back to where only failed and slow calls keep their profiles."""


def profiled_calls(rows: Sequence[table.Row]) -> list[ProfiledCall]:
    return [
        ProfiledCall(row.id, row.outcome, row.started_at, row.run_s, profile)
        for row in rows
        if row.run_s and (profile := row.read_profile()) is not None
    ]


def function_profile(store: Store, selection: Selection) -> FunctionProfile | None:
    """Return the profile of the selected calls, which are one function's, or `None` if none was profiled."""
    calls = profiled_calls(table.selected(store, selection, _MERGED_CALLS, _MERGED_CALLS // 10))
    if not (latest := calls[:_MERGED_CALLS]):
        return None
    return FunctionProfile(
        Calls(latest), _compare(latest, calls), latest[-1].started_at < table.recent_since(store)
    )


def _compare(latest: list[ProfiledCall], with_slowest: list[ProfiledCall]) -> Comparison | None:
    by_time, candidates = (
        sorted((call for call in calls if call.outcome == "ok"), key=lambda call: -call.run_s)
        for calls in (latest, with_slowest)
    )
    if (count := len(by_time)) < MIN_COMPARED_CALLS:
        return None
    typical, slow = Calls(by_time[count // 4 : -(count // 4)]), Calls(candidates[: max(1, count // 10)])
    before, after = ({line.frame: line.seconds for line in time_by_line(c.profiles)} for c in (typical, slow))
    lines = [LineChange(frame, before.get(frame, 0), after.get(frame, 0)) for frame in before | after]
    return Comparison(typical, slow, sorted(lines, key=lambda line: line.typical_s - line.slow_s))
