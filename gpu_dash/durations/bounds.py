"""Turns a predicted run time into a reservation (the seconds to ask ZeroGPU for) that few calls exceed.

The reservation is the prediction times a safety margin, plus time for a cold start, which is the start of a
new worker process.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from ..core.quota import COLD_START_S
from ..core.records import Outcome
from ..history import StoredCall

MIN_CALLS = 30
"""How many completed calls are needed before a model is fitted or advice is given."""
RISK = 0.007
"""The fraction of calls that may exceed their reservation, if every call has a cold start.

In practice fewer calls exceed it, because reservations are rounded up to whole seconds.
"""
SLACK_S = 0.5
"""Seconds added to every run time, to cover messages to and from ZeroGPU's scheduler, which we cannot time.

It also keeps very short calls from increasing the safety margin. Their jitter is small in seconds, but large
as a ratio.
"""
CUT_SHORT: tuple[Outcome, ...] = ("reservation_exceeded", "time_limit")
"""The outcomes of calls that were stopped before they finished, so their full run time is unknown."""
_COLD_START_RISK = 0.1
"""The fraction of cold starts that may take longer than `Bound.cold_start_s`.

The safety margin on the run time covers those slow starts. If the cold start time and the margin each had to
cover nearly every call, the reservation would be too long.
"""
_CLOSE_LOG_RATIO = 0.1
"""Two log ratios that differ by less than this, about 10 %, count as close."""
_LOG_2 = math.log(2)


class Bound(NamedTuple):
    """The safety margin and the cold start time that turn a predicted run time into a safe reservation."""

    margin: float
    """The factor by which the predicted run time is multiplied."""
    cold_start_s: float
    longest_cold_start_s: float

    def run_s(self, expected_s: float) -> float:
        """Return the run time that few calls with this prediction will exceed, without a cold start."""
        return (expected_s + SLACK_S) * self.margin

    def reservation_s(self, expected_s: float, time_limit_s: float | None) -> float:
        """Return the seconds to reserve, including a cold start.

        A call is stopped soon after its time limit, so no time is reserved for running longer than that.
        """
        max_s = (time_limit_s or math.inf) + 2 * SLACK_S + self.longest_cold_start_s
        return min(self.run_s(expected_s) + self.cold_start_s, max_s)


def calibrate(calls: Sequence[StoredCall], expected_s: Sequence[float | None]) -> Bound:
    """Return a `Bound` that only the fraction `RISK` of similar calls will exceed.

    `expected_s` has the run time that would have been predicted for each call, or `None` to leave the call
    out.

    Nobody knows whether the next call will start cold, so every call is treated as a cold start. A warm call
    (on a reused worker) is given the startup time of one of the cold calls.
    """
    starts = _cold_starts(calls)
    logs = [math.log(SLACK_S + start) for start in starts]
    step = 0.3 / math.sqrt(len(starts)) if any(starts) else 0
    usual_s, longest_s = (
        math.exp(_upper_quantile(logs, risk, step)) - SLACK_S for risk in (_COLD_START_RISK, RISK)
    )
    borrowed_starts, completed, cut = itertools.cycle(starts), list[float](), list[float]()
    for call, expected in zip(calls, expected_s, strict=True):
        if expected is not None and call.run_s is not None and call.outcome in ("ok", *CUT_SHORT):
            extra_startup_s = ((call.startup_s or 0) if call.cold else next(borrowed_starts)) - usual_s
            ratio = max(call.work_s + SLACK_S + extra_startup_s, SLACK_S / 10) / (expected + SLACK_S)
            (completed if call.outcome == "ok" else cut).append(math.log(ratio))
    scores = _with_cut_calls(completed, cut) or [0]
    return Bound(math.exp(max(0, _upper_quantile(scores, RISK, 0.02))), max(0, usual_s), max(0, longest_s))


def cut_by_reservation(calls: Sequence[StoredCall]) -> list[StoredCall]:
    """Return the calls that were stopped because their reservation was too short.

    A call is left out if its worker had not started after several times the usual cold start. That worker was
    stuck, so a longer reservation would not have helped.
    """
    starts = [call.startup_s or 0 for call in calls if call.cold]
    stuck_s = 4 * statistics.median(starts) + COLD_START_S if starts else math.inf
    cut = [call for call in calls if call.outcome == "reservation_exceeded"]
    return [call for call in cut if call.run_s is not None or (call.requested_s or 0) < stuck_s]


def _cold_starts(calls: Sequence[StoredCall]) -> list[float]:
    """Return the cold start times, or a list of one default time if no call had a cold start.

    A start that used up the whole reservation counts as 1.5 times that reservation.
    """
    starts: list[float] = [call.startup_s or 0 for call in calls if call.cold]
    unfinished = [call for call in cut_by_reservation(calls) if call.run_s is None]
    starts += [1.5 * (call.requested_s or 0) for call in unfinished]
    return starts or [COLD_START_S if any(call.requested_s for call in calls) else 0.0]


def _with_cut_calls(completed: list[float], cut: list[float]) -> list[float]:
    """Return the log ratios of the completed calls, plus estimates for the calls that were cut short.

    Each ratio is a call's actual time divided by its predicted time. A call that was cut short (stopped
    before it finished) needed more time than it got. Assume 1.5 times as much, or more if many calls were
    cut. A call that was stopped well within the completed calls' range of ratios says nothing about slow
    calls, and is left out.
    """
    high = sorted(completed)[-1 - len(completed) // 20] if completed else -math.inf
    log_increase = math.log(1.5 + 2 * len(cut) / max(1, len(completed) + len(cut)))
    return completed + [score + log_increase for score in cut if score >= high - _CLOSE_LOG_RATIO]


def _upper_quantile(logs: Sequence[float], risk: float, min_step: float) -> float:
    """Return the value that the next sample will exceed with probability `risk`."""
    top = sorted(logs, reverse=True)
    if len(top) >= MIN_CALLS // 2 and top[0] - top[1] > max(_LOG_2, 3 * (top[1] - top[6])):
        # Drop a single outlier, such as a first call that compiles. If there are two outliers, both are kept.
        del top[0]
    # A new sample exceeds the kth highest of n earlier samples with probability k / (n + 1).
    rank = (len(top) + 1) * risk
    if rank >= 1:
        return top[int(rank) - 1]
    # There are too few samples to use that rule. Extrapolate above the highest sample, assuming an
    # exponential tail.
    tail = top[: max(6, len(top) // 5)]
    step = sum(value - tail[-1] for value in tail) / max(1, len(tail) - 1)
    return top[0] + min(_LOG_2, max(step, min_step) * math.log(1 / rank))
