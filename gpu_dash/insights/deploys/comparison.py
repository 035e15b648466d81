"""Compares one function's calls before and after a deploy, and decides what counts as a regression."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ...core.records import CAUSED_BY_VISITOR
from ...durations.features import Features
from ...history import StoredCall
from ..explain.inputs import read_figures
from . import origins
from .equal_inputs import Effects, Inputs, Pairs, chance_of_as_many

Verdict = Literal["worse", "better", "same", "unclear", "too_few"]

MIN_CALLS = 10
NOT_COMPARED = (*CAUSED_BY_VISITOR, "busy", "no_gpu", "platform_error")
"""These outcomes depend on the visitors, the load or the platform, and say nothing about a deploy."""
_SMALLEST_CHANGE = math.log(1.12)
_SURE_CHANGE = math.log(1.03)
"""A change counts if it is estimated at `_SMALLEST_CHANGE` or more, and is surely above this."""
_LARGE_CHANGE = math.log(1.25)
_STANDARD_ERRORS = 3.1
_MORE_FAILURES_P, _NEW_FAILURE_P = 0.001, 0.005
_FAILURE_DISTANCE = 2
"""Inputs that change the chance of a failure count this much more than those that change the time."""
_COLD = " cold"


class Measure(NamedTuple):
    """A figure before and after the deploy. Unless the verdict is "too_few", both are for equal inputs."""

    verdict: Verdict
    before: float | None
    after: float | None
    calls: int
    """How many of the later calls could be compared."""

    @property
    def ratio(self) -> float | None:
        return self.after / self.before if self.before and self.after is not None else None


class NewFailure(NamedTuple):
    first: StoredCall
    calls: int
    is_regression: bool
    """False if it is rare enough that the calls before the deploy may have missed it by chance."""


class Comparison(NamedTuple):
    function: str
    calls_before: int
    calls_after: int
    failures: Measure
    """The share of the calls that failed."""
    new_failures: list[NewFailure]
    run_s: Measure
    memory_mb: Measure
    cold_start_s: Measure

    @property
    def has_enough_calls(self) -> bool:
        return self.failures.verdict != "too_few"

    @property
    def regressions(self) -> list[str]:
        has_new_failure = any(failure.is_regression for failure in self.new_failures)
        found = {
            "new_failure": has_new_failure,
            "more_failures": self.failures.verdict == "worse" and not has_new_failure,
            "slower": self.run_s.verdict == "worse",
            "more_memory": self.memory_mb.verdict == "worse",
        }
        return [kind for kind, is_found in found.items() if is_found]


class _Figure(NamedTuple):
    read: Callable[[StoredCall], float | None]
    noise: float
    """A change by less than this is not reported, whatever its ratio."""


_RUN = _Figure(lambda call: call.run_s if call.outcome == "ok" else None, 0.002)
_MEMORY = _Figure(
    lambda call: call.peak_memory_mb if call.outcome == "ok" and not call.memory_shared else None, 16
)
_COLD_START = _Figure(lambda call: call.startup_s if call.cold else None, 0.1)


def compare(
    before: Sequence[StoredCall],
    after: Sequence[StoredCall],
    new: Collection[str] = (),
    same_code: bool = True,
) -> Comparison:
    """Compare one function's calls, which are oldest first. `after` has at least one.

    Args:
        new: The `origins.identity` of each failure that no call had before the deploy.
    """
    calls = [*before, *after]
    features = _features(before, after, same_code)
    inputs = Inputs(features[: len(before)], features[len(before) :])
    run_s, run_effects = _measure(_RUN, calls, inputs)
    memory_mb, memory_effects = _measure(_MEMORY, calls, inputs)
    cold_start_s, _ = _measure(_COLD_START, calls, Inputs([{}] * len(before), [{}] * len(after)))
    # On ZeroGPU a failure ends the worker. So a cold start is the result of a failure, not its cause.
    failures, new_failures = _failures(calls, inputs.without(_COLD), [run_effects, memory_effects], new)
    return Comparison(
        after[0].function, len(before), len(after), failures, new_failures, run_s, memory_mb, cold_start_s
    )


def _features(before: Sequence[StoredCall], after: Sequence[StoredCall], same_code: bool) -> list[Features]:
    """Return each call's features. A cold start and an overlap slow a call too, so they count as inputs."""
    sides = [[read_figures(call.figures) for call in calls] for calls in (before, after)]
    features = [*sides[0], *sides[1]]
    # New code may have other parameters, and one of the deploys may have stored no figures.
    if not (same_code and all(any(side) for side in sides)):
        shared = set.intersection(*({name for call in side for name in call} for side in sides))
        features = [{name: value for name, value in call.items() if name in shared} for call in features]
    return [
        {_COLD: bool(call.cold), " overlapped": call.memory_shared} | own
        for call, own in zip([*before, *after], features, strict=True)
    ]


def _measure(figure: _Figure, calls: Sequence[StoredCall], inputs: Inputs) -> tuple[Measure, Effects | None]:
    values = np.array([*map(figure.read, calls)], float)
    is_known = np.isfinite(values) & (values >= 0)
    before, after = values[is_known & ~inputs.is_later], values[is_known & inputs.is_later]
    if len(before) < MIN_CALLS:
        return Measure("too_few", _median(before), _median(after), 0), None
    logs = np.log(np.where(is_known, values, np.nan) + figure.noise / 10)
    effects = inputs.effects_on(logs)
    pairs = Pairs(inputs.distances(effects), is_known)
    if min(pairs.later_calls, pairs.earlier_calls + 1e-6) < MIN_CALLS:
        return Measure("too_few", _median(before), _median(after), pairs.later_calls), effects
    change, error = inputs.shift(logs, effects, pairs)
    typical = float(np.median(values[inputs.is_later][pairs.is_matched]))
    earlier = max(0, (typical + figure.noise / 10) / math.exp(change) - figure.noise / 10)
    # With few calls the error is itself uncertain, as in Student's t.
    margin = _STANDARD_ERRORS * error * (1 + 3 / min(pairs.later_calls, pairs.earlier_calls))
    verdict: Verdict = "same" if change + margin < _LARGE_CHANGE else "unclear"
    if abs(typical - earlier) < figure.noise:
        verdict = "same" if typical < 4 * figure.noise else verdict
    elif abs(change) >= max(_SMALLEST_CHANGE, _SURE_CHANGE + margin):
        verdict = "worse" if change > 0 else "better"
    return Measure(verdict, earlier, typical, pairs.later_calls), effects


def _median(values: Any) -> float | None:
    return float(np.median(values)) if len(values) else None


def _failures(
    calls: Sequence[StoredCall], inputs: Inputs, effects: Sequence[Effects | None], new: Collection[str]
) -> tuple[Measure, list[NewFailure]]:
    """Compare the failures of calls with equal inputs, since larger inputs also reach limits more often."""
    failed, is_later = np.array([call.outcome != "ok" for call in calls]), inputs.is_later
    identities = np.array([origins.identity(call) if call.outcome != "ok" else "" for call in calls])
    counts = collections.Counter(each for each in identities[is_later].tolist() if each in new)
    firsts = {each: calls[int((identities == each).argmax())] for each in counts}
    pairs = _pairs_for_failures(failed, inputs, effects) if not is_later.all() else None
    if pairs is None or not pairs.later_calls:
        shares = (float(side.mean()) if len(side) else None for side in (failed[~is_later], failed[is_later]))
        new_failures = [NewFailure(firsts[each], count, False) for each, count in counts.most_common()]
        return Measure("too_few", next(shares), next(shares), 0), new_failures
    later, earlier = pairs.later_calls, math.floor(pairs.earlier_calls + 1e-6)

    def chance(is_hit: Any) -> float:
        earlier_hits = round(earlier * float((pairs.earlier_shares * is_hit[~is_later]).sum()) + 0.3)
        return chance_of_as_many(int(is_hit[is_later][pairs.is_matched].sum()), later, earlier_hits, earlier)

    verdict: Verdict = "too_few" if min(later, earlier) < MIN_CALLS else "same"
    before = min(1, float((pairs.earlier_shares * failed[~is_later]).sum()))
    after = float(failed[is_later][pairs.is_matched].mean())
    if chance(failed) < _MORE_FAILURES_P:
        verdict = "worse"
    elif chance(~failed) < _MORE_FAILURES_P:
        verdict = "better"
    elif verdict == "same" and after > before + 0.05:
        verdict = "unclear"
    new_failures = [
        NewFailure(firsts[each], count, count > 1 and chance(identities == each) < _NEW_FAILURE_P)
        for each, count in counts.most_common()
    ]
    if any(failure.is_regression for failure in new_failures) and after > before:
        verdict = "worse"
    return Measure(verdict, before, after, later), new_failures


def _pairs_for_failures(failed: Any, inputs: Inputs, effects: Sequence[Effects | None]) -> Pairs:
    distances = [inputs.distances(each) for each in effects if each is not None]
    if failed[~inputs.is_later].any():
        # Only the earlier calls are fitted. What makes the later ones fail may be just what has broken.
        earlier = np.where(inputs.is_later, np.nan, failed)
        distances.append(_FAILURE_DISTANCE * inputs.distances(inputs.effects_on(earlier, is_robust=False)))
    is_usable = np.ones(len(failed), bool)
    is_usable[inputs.is_later] = inputs.is_in_earlier_range()
    nothing = np.zeros((inputs.is_later.sum(), (~inputs.is_later).sum()))
    return Pairs(np.maximum.reduce([nothing, *distances]), is_usable)
