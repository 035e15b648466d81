"""Judges one function by its latest calls: whether it is broken, locks visitors out, or has recovered."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from .ended_calls import SMALLEST_QUOTA_S, EndedCall, FunctionCalls

FAILING_STREAK = 5
_DEGRADED_COUNT = 3
_DEGRADED_SHARE = 0.1
_NO_ROOM = ("busy", "no_gpu")
_STOPPED_AFTER_GAPS = 3
"""Failures have stopped after this many times as many successes as there used to be between two failures."""
RECOVERED_AFTER = 5
"""A function is healthy again once its failures have stopped, and this many calls in a row have succeeded."""


class Finding(NamedTuple):
    word: Literal["healthy", "degraded", "failing"]
    reason: str
    functions: tuple[str, ...] = ()
    """The functions that are failing."""


def judge(function: FunctionCalls, since: float) -> Iterator[Finding]:
    """Yield what there is to say about a function. Calls that ended at `since` or later are recent."""
    recent = ended_since(function.counted, since)
    findings = _judge_faults(function, recent), _judge_lockout(function, recent, since)
    yield from filter(None, findings)
    fell_back = list(itertools.takewhile(lambda call: call.fell_back, recent))
    if len(fell_back) >= FAILING_STREAK:
        name, count = function.name, len(fell_back)
        yield Finding("degraded", f"The last {count:,} calls of {name} got no GPU, and ran its CPU fallback.")


def ended_since(calls: Iterable[EndedCall], since: float) -> list[EndedCall]:
    return [call for call in calls if call.at >= since]


def failure_streak(calls: Iterable[EndedCall]) -> list[EndedCall]:
    return list(itertools.takewhile(lambda call: call.outcome != "ok", calls))


def are_many(failed: int, total: int) -> bool:
    """Return whether this many failures, among `total` calls, make an app degraded."""
    return failed >= max(_DEGRADED_COUNT, _DEGRADED_SHARE * total) or (failed >= 2 and 2 * failed > total)


def last_calls(count: int) -> str:
    return "last call" if count == 1 else f"last {count:,} calls"


def _cause(faults: Sequence[EndedCall]) -> str:
    outcome, count = collections.Counter(call.outcome for call in faults).most_common(1)[0]
    return ("" if count == len(faults) else "most often ") + outcome.replace("_", " ")


def _judge_faults(function: FunctionCalls, recent: Sequence[EndedCall]) -> Finding | None:
    name, streak = function.name, failure_streak(function.counted)
    faults = [call for call in recent if call.outcome != "ok"]
    # A function that only found no room is not broken, unless it never finds any. So those failures count
    # only while they are recent, and while there is no recent success.
    has_only_faults = bool(faults) and len(faults) == len(recent)
    if sum(has_only_faults or call.outcome not in _NO_ROOM for call in streak) >= FAILING_STREAK:
        return Finding(
            "failing", f"The last {len(streak):,} calls of {name} failed ({_cause(streak)}).", (name,)
        )
    if len(recent_streak := failure_streak(recent)) >= _DEGRADED_COUNT:
        return Finding("degraded", f"{name} has failed {len(recent_streak):,} times in a row.")
    places = [place for place, call in enumerate(recent) if call.outcome != "ok"]
    has_many = are_many(len(faults), len(recent))
    gaps = [later - earlier - 1 for earlier, later in itertools.pairwise(places[:FAILING_STREAK])]
    had_streak = gaps[: _DEGRADED_COUNT - 1] == [0] * (_DEGRADED_COUNT - 1)
    if (has_many or had_streak) and (successes := places[0]) > _STOPPED_AFTER_GAPS * max(gaps):
        return Finding(
            "healthy" if successes >= RECOVERED_AFTER else "degraded",
            f"The failures have stopped: the {last_calls(successes)} of {name} succeeded.",
        )
    if has_many:
        share = f"{len(faults):,} of the last {len(recent):,} calls"
        return Finding("degraded", f"{share} of {name} failed ({_cause(faults)}).")
    return None


def _judge_lockout(function: FunctionCalls, recent: Sequence[EndedCall], since: float) -> Finding | None:
    """Judge the calls that were refused because they asked for more than some visitors ever have."""
    if not function.locked_out:
        return None
    name, latest = function.name, function.locked_out[0]
    successes = [call for call in function.counted if call.outcome == "ok"]
    last_counted = function.counted[0].number if function.counted else -1
    streak = [call for call in function.locked_out if call.number > last_counted]
    why = (
        f"its reservation, {latest.quota_s:,} s of quota, is more than an anonymous visitor has in a day "
        f"({SMALLEST_QUOTA_S} s)"
    )
    # A success with such a reservation shows that some visitors can get in. Then one visitor who keeps
    # trying must not make the app fail: it takes several, and no recent success.
    got_in = [call for call in successes if function.reservation_varies or call.quota_s >= latest.quota_s]
    are_several = len({call.visitor for call in streak}) >= FAILING_STREAK and not ended_since(got_in, since)
    if len(streak) >= FAILING_STREAK and (are_several or not got_in):
        return Finding("failing", f"The last {len(streak):,} calls of {name} were refused: {why}.", (name,))
    refused = len(ended_since(function.locked_out, since))
    if refused and not streak and not function.reservation_varies and successes:
        later = [call for call in successes if call.number > latest.number]
        if later and later[0].quota_s <= SMALLEST_QUOTA_S:
            return Finding("healthy", f"The refusals have stopped: {name} now reserves less, and succeeds.")
    if refused and (are_many(refused, refused + len(recent)) or not recent or (streak and not got_in)):
        count = "A call" if refused == 1 else f"{refused:,} calls"
        return Finding("degraded", f"{count} of {name} {'was' if refused == 1 else 'were'} refused: {why}.")
    return None
