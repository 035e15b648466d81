"""Estimates how much a value changed from one set of calls to another, for calls with equal inputs.

A regression over both sets finds how much each feature of the arguments affects the value. That gives a
distance between two calls, in which a seed hardly counts. Each later call is then compared with the earlier
calls near it, and the regression corrects for the distance that remains. A call with no earlier call near it
is left out, so nothing is extrapolated.

As in durations/fitting.py, and for its reason, NumPy's BLAS and LAPACK routines are not used.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...durations.features import MAX_FEATURES, Features
from ...durations.fitting import sweep

_NEAR = 0.3
"""Two calls are near each other if their inputs alone would change the value by less than this."""
_MAX_LEVELS = 8
"""A feature with this few values may be a choice, such as a model, so each value gets its own effect."""
_PRIOR_OF_POWER, _PRIOR_OF_LEVEL = 1.5, 0.3
"""The size that an effect is assumed to have, as a standard deviation, where the calls do not show it."""
_MIN_NOISE = 0.01
_OUTLIER = 2.5
"""A residual counts for no more than this many standard deviations, so one stalled call decides nothing."""
_CORRECTION_ERROR = 0.2
"""The share of its correction by which the regression is assumed to be wrong."""


class Shift(NamedTuple):
    change: float
    error: float
    """The standard error of `change`."""


class Effects(NamedTuple):
    weights: Any
    covariance: Any


class Inputs:
    """The features of the earlier calls and then of the later calls, as the columns of a regression."""

    def __init__(self, before: Sequence[Features], after: Sequence[Features]) -> None:
        calls = [*before, *after]
        self.is_later = np.arange(len(calls)) >= len(before)
        self._values: dict[str, Any] = {}
        self._columns_of_feature: dict[str, slice] = {}
        columns: list[Any] = []
        priors: list[float] = []
        for name in list(dict.fromkeys(name for call in calls for name in call))[: 2 * MAX_FEATURES]:
            values = np.array([call.get(name, 0) for call in calls], float)
            if len(levels := sorted(set(values.tolist()))) > 1:
                offset = 0 if levels[0] > 0 else (levels[1] - levels[0]) - levels[0]
                own = [np.log(np.maximum(values + offset, 1e-300))]
                own += [values == level for level in levels] if 2 < len(levels) <= _MAX_LEVELS else []
                self._values[name] = values
                self._columns_of_feature[name] = slice(len(columns), len(columns) + len(own))
                columns += own
                priors += [_PRIOR_OF_POWER, *[_PRIOR_OF_LEVEL] * (len(own) - 1)]
        design = np.array(columns, float).reshape(len(columns), len(calls)).T
        self._design, self._priors = design - design.mean(axis=0), np.array(priors)

    def without(self, name: str) -> Inputs:
        """Return these inputs as if every call had the same value of one feature."""
        others = copy.copy(self)
        others._values = {each: values for each, values in self._values.items() if each != name}
        others._design = self._design.copy()
        others._design[:, self._columns_of_feature.get(name, slice(0))] = 0
        return others

    def distances(self, effects: Effects) -> Any:
        """Return the distance from each later call (the rows) to each earlier call (the columns)."""
        weights, covariance = effects
        later, earlier = self._design[self.is_later], self._design[~self.is_later]
        distances = np.zeros((len(later), len(earlier)))
        for columns in self._columns_of_feature.values():
            effect = np.einsum("ij,j", self._design[:, columns], weights[columns])
            distances += abs(effect[self.is_later, None] - effect[~self.is_later])
        # An effect that the calls do not show may be large, so the uncertainty adds to the distance.
        of_later, of_earlier = (np.einsum("ij,jk->ik", side, covariance) for side in (later, earlier))
        variances = (of_later * later).sum(axis=1)[:, None] + (of_earlier * earlier).sum(axis=1)
        variances -= 2 * np.einsum("ij,kj->ik", of_later, earlier)
        return distances + np.sqrt(np.maximum(variances, 0))

    def effects_on(self, values: Any, is_robust: bool = True) -> Effects:
        """Fit the inputs' effects on `values`, which has one for each call. A value of NaN is left out.

        It is a ridge regression, with an intercept for each set of calls.
        """
        known = ~np.isnan(values)
        design = np.column_stack([self._design, self.is_later, ~self.is_later])[known]
        target, count = values[known], len(self._priors)
        precisions = np.diag([*self._priors**-2, 1e-6, 1e-6, 0])
        both, noise, trust = np.column_stack([design, target]), _PRIOR_OF_LEVEL, np.ones(len(target))
        for _ in range(3):
            matrix = np.einsum("ij,ik->jk", both * trust[:, None], both) / noise**2 + precisions
            for column in range(count + 2):
                sweep(matrix, column)
            residuals = target - np.einsum("ij,j", design, matrix[:-1, -1])
            spare = len(target) - (count + 2) - (matrix.diagonal() * precisions.diagonal()).sum()
            if spare >= 3:  # With fewer degrees of freedom, the residuals say little about the noise.
                spread = _spread(residuals) if is_robust else float(residuals.std())
                noise = max(_MIN_NOISE, spread * math.sqrt(len(target) / spare))
            if is_robust:
                trust = _OUTLIER * noise / np.maximum(abs(residuals), _OUTLIER * noise)
        return Effects(matrix[:count, -1], -matrix[:count, :count])

    def is_in_earlier_range(self) -> Any:
        """Return, for each later call, whether each of its features is within the earlier calls' range."""
        inside = np.ones(len(self.is_later), bool)
        for values in self._values.values():
            earlier = values[~self.is_later]
            inside &= (values >= earlier.min()) & (values <= earlier.max())
        return inside[self.is_later]

    def shift(self, values: Any, effects: Effects, pairs: Pairs) -> Shift:
        """Return the mean change of `values` from the earlier calls to the later calls that are near them."""
        explained = np.einsum("ij,j", self._design, effects.weights)
        residuals = values - explained
        is_used = pairs.earlier_shares > 0
        before, after = residuals[~self.is_later][is_used], residuals[self.is_later][pairs.is_matched]
        reach = _OUTLIER * max(_MIN_NOISE, _spread(before), _spread(after))
        before, after = (np.clip(r, np.median(r) - reach, np.median(r) + reach) for r in (before, after))
        differences = after - np.einsum("ij,j", pairs.weights[:, is_used], before)
        variance = max(differences.var(ddof=1), before.var(ddof=1)) / len(after) * _drift_factor(differences)
        variance += before.var(ddof=1) / pairs.earlier_calls * _drift_factor(before)
        shares = np.concatenate([-pairs.earlier_shares, pairs.is_matched / len(after)])
        imbalance = np.einsum("i,ij", shares, self._design)
        variance += np.einsum("i,ij,j", imbalance, effects.covariance, imbalance)
        variance += (_CORRECTION_ERROR * (shares * explained).sum()) ** 2
        return Shift(float(differences.mean()), math.sqrt(max(0, variance)))


class Pairs:
    """Gives each later call the earlier calls that are near it. Calls that are not usable are left out."""

    def __init__(self, distances: Any, is_usable: Any) -> None:
        later = len(distances)
        nearness = np.maximum(0, 1 - (distances / _NEAR) ** 2)
        nearness *= is_usable[-later:, None] & is_usable[:-later]
        self.is_matched = nearness.sum(axis=1) > 0
        self.weights = nearness[self.is_matched] / nearness[self.is_matched].sum(axis=1, keepdims=True)
        self.later_calls = int(self.is_matched.sum())
        self.earlier_shares = self.weights.sum(axis=0) / max(1, self.later_calls)
        """Each earlier call's share in the comparison. The shares add up to 1."""
        self.earlier_calls = 1 / float((self.earlier_shares**2).sum() or math.inf)
        """How many earlier calls with equal shares would be as precise."""


def chance_of_as_many(later_hits: int, later: int, earlier_hits: int, earlier: int) -> float:
    """Return the p-value of Fisher's exact test that the later calls have more hits than the earlier ones."""
    hits = later_hits + earlier_hits
    ways = sum(
        math.comb(later, count) * math.comb(earlier, hits - count) for count in range(later_hits, hits + 1)
    )
    return ways / math.comb(later + earlier, hits)


def _spread(residuals: Any) -> float:
    """Return the standard deviation, estimated in a way that outliers do not affect."""
    return 1.4826 * float(np.median(abs(residuals - np.median(residuals))))


def _drift_factor(residuals: Any) -> float:
    """Return how much less precise a mean is because consecutive calls are alike, as on a busy machine."""
    centred = residuals - residuals.mean()
    likeness = float((centred[1:] * centred[:-1]).sum() / ((centred**2).sum() or 1))
    likeness = min(0.9, max(0, likeness))
    return (1 + likeness) / (1 - likeness)
