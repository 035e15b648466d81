"""A reservation that few calls will outlast: a margin on the expected run, plus a cold start."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from ..core.quota import COLD_START_S
from ..core.records import Outcome
from ..history import StoredCall

LEAST_CALLS = 30
RISK = 0.007
"""The share of calls that may outlast a bound, if all start cold. Rounding up saves some of those."""
SLACK_S = 0.5
"""Added to every run, for the messages to and from the scheduler, which we cannot time.

It also keeps the jitter of very short calls, which is large only as a ratio, out of the margin.
"""
CUT_SHORT: tuple[Outcome, ...] = ("reservation_exceeded", "time_limit")
_COLD_START_RISK = 0.1
"""The margin is set to cover the rest. Two bounds that were each rarely passed would add up to too much."""
_NEARLY = 0.1
_TWICE = math.log(2)


class Bound(NamedTuple):
    margin: float
    cold_start_s: float
    longest_cold_start_s: float

    def run_s(self, expected_s: float) -> float:
        return (expected_s + SLACK_S) * self.margin

    def reservation_s(self, expected_s: float, time_limit_s: float | None) -> float:
        """No call runs for long past its time limit, so there is no use in reserving for that."""
        most_s = (time_limit_s or math.inf) + 2 * SLACK_S + self.longest_cold_start_s
        return min(self.run_s(expected_s) + self.cold_start_s, most_s)


def calibrate(calls: Sequence[StoredCall], expected_s: Sequence[float | None]) -> Bound:
    """`expected_s` has each call's run time as it would have been foreseen, or `None` to leave the call out.

    Nobody knows whether the next call will start cold, so each is scored as if it had: a warm one is lent
    the start of another.
    """
    starts = _cold_starts(calls)
    logs = [math.log(SLACK_S + start) for start in starts]
    step = 0.3 / math.sqrt(len(starts)) if any(starts) else 0
    usual_s, longest_s = (math.exp(_upper(logs, risk, step)) - SLACK_S for risk in (_COLD_START_RISK, RISK))
    lent, whole, cut = itertools.cycle(starts), list[float](), list[float]()
    for call, expected in zip(calls, expected_s, strict=True):
        if expected is not None and call.run_s is not None and call.outcome in ("ok", *CUT_SHORT):
            beyond_s = ((call.startup_s or 0) if call.cold else next(lent)) - usual_s
            ratio = max(call.work_s + SLACK_S + beyond_s, SLACK_S / 10) / (expected + SLACK_S)
            (whole if call.outcome == "ok" else cut).append(math.log(ratio))
    scores = _with_lower_bounds(whole, cut) or [0]
    return Bound(math.exp(max(0, _upper(scores, RISK, 0.02))), max(0, usual_s), max(0, longest_s))


def cut_by_reservation(calls: Sequence[StoredCall]) -> list[StoredCall]:
    """Less those whose worker never started, in several times the usual. No reservation would have helped."""
    starts = [call.startup_s or 0 for call in calls if call.cold]
    stuck_s = 4 * statistics.median(starts) + COLD_START_S if starts else math.inf
    cut = [call for call in calls if call.outcome == "reservation_exceeded"]
    return [call for call in cut if call.run_s is not None or (call.requested_s or 0) < stuck_s]


def _cold_starts(calls: Sequence[StoredCall]) -> list[float]:
    starts: list[float] = [call.startup_s or 0 for call in calls if call.cold]
    unfinished = [call for call in cut_by_reservation(calls) if call.run_s is None]
    starts += [1.5 * (call.requested_s or 0) for call in unfinished]
    return starts or [COLD_START_S if any(call.requested_s for call in calls) else 0.0]


def _with_lower_bounds(whole: list[float], cut: list[float]) -> list[float]:
    """A call that was cut short needed more than it got: half as much again, or more if many were cut.

    One that was stopped well within the usual says nothing of the tail.
    """
    high = sorted(whole)[-1 - len(whole) // 20] if whole else -math.inf
    more = math.log(1.5 + 2 * len(cut) / max(1, len(whole) + len(cut)))
    return whole + [score + more for score in cut if score >= high - _NEARLY]


def _upper(logs: Sequence[float], risk: float, least_step: float) -> float:
    """What the next value will exceed with this chance."""
    top = sorted(logs, reverse=True)
    if len(top) >= LEAST_CALLS // 2 and top[0] - top[1] > max(_TWICE, 3 * (top[1] - top[6])):
        del top[0]  # It stands alone, as a first call that compiles does. A second like it will count.
    # The next of n + 1 like values is above the kth highest of the others with a chance of k / (n + 1).
    rank = (len(top) + 1) * risk
    if rank >= 1:
        return top[int(rank) - 1]
    # There are too few for that. Go on beyond the highest, as if the tail kept thinning at the rate seen.
    tail = top[: max(6, len(top) // 5)]
    step = sum(value - tail[-1] for value in tail) / max(1, len(tail) - 1)
    return top[0] + min(_TWICE, max(step, least_step) * math.log(1 / rank))
