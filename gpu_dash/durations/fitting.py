"""Fits a `Model` of run time to stored calls.

The model is a fixed time plus a product of powers of the features, such as `c * steps**a * pixels**b`. The
logarithm of that product is linear in the exponents, so they are fitted by linear least squares on
logarithms. A feature is used only if it improves the fit by a statistically significant amount.

This module avoids NumPy's BLAS and LAPACK routines, because they take locks. If another thread forked a
worker while such a lock was held, the worker could deadlock.
"""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..history import StoredCall
from . import bounds, features
from .bounds import MIN_CALLS, SLACK_S, Bound
from .model import Factor, Model

_MIN_LIKELIHOOD_GAIN = 14
"""A feature is used only if it increases `2 * log-likelihood` by at least this much.

An irrelevant feature reaches this gain by chance in 1 fit out of 2,000.
"""
_FIXED_FRACTIONS = (0, 0.25, 0.45, 0.6, 0.72, 0.82, 0.9, 0.96)
"""The candidates for the fixed part of the run time, as fractions of the 5th-percentile run time."""
_MANY_VALUES = 10
"""A feature that does not affect run time needs this many distinct values to get a `Factor.leeway`."""
_MIN_RELATIVE_ERROR = 0.003
"""The smallest relative error that a measured time is assumed to have."""


class _Fit(NamedTuple):
    score: float
    """The error plus a penalty for each parameter. Lower is better."""
    fixed_s: float
    weights: Any
    """The logarithm of `Model.typical_s`, followed by each feature's exponent."""
    errors: Any
    """Each call's leave-one-out error: the log ratio of its time to the prediction of a fit without it."""


def fit(calls: Sequence[StoredCall]) -> Model | None:
    """Return a model of the calls' run time, or `None` if too few of them completed.

    Only completed calls are fitted. Calls that were stopped before they finished affect only the model's
    `Bound` (its safety margin).
    """
    completed = [call for call in calls if _is_training_sample(call)]
    if len(completed) < MIN_CALLS:
        return None
    each_call = [json.loads(call.figures or "") for call in completed]
    names = list(dict.fromkeys(name for own in each_call for name in own))[: 2 * features.MAX_FEATURES]
    values = np.array([[own.get(name, 0) for name in names] for own in each_call], float)
    factors = [_make_factor(name, column) for name, column in zip(names, values.T, strict=True)]
    varied = [index for index, factor in enumerate(factors) if factor.low < factor.high]
    logs = np.log(values[:, varied] + [factors[index].offset for index in varied])
    logs -= [factors[index].centre for index in varied]

    seconds = np.array([call.work_s for call in completed])
    design = np.column_stack([np.ones(len(completed)), logs])
    short_s = float(np.sort(seconds)[len(completed) // 20])
    best = min(
        (_fit_with_fixed_part(design, seconds, short_s * share) for share in _FIXED_FRACTIONS),
        key=lambda f: f.score,
    )
    for index, power in zip(varied, best.weights[1:].tolist(), strict=True):
        if power:
            factors[index] = factors[index]._replace(power=power, leeway=0)
    model = Model(
        len(completed), best.fixed_s, math.exp(best.weights[0]), factors, *_seen_region(logs), Bound(1, 0, 0)
    )
    predicted = ((seconds + SLACK_S) / np.exp(best.errors) - SLACK_S).tolist()
    others = [call for call in calls if not _is_training_sample(call)]
    predicted += [model.predict_s(json.loads(call.figures)) if call.figures else None for call in others]
    return model._replace(bound=bounds.calibrate(completed + others, predicted))


def _is_training_sample(call: StoredCall) -> bool:
    return call.outcome == "ok" and call.figures is not None and call.run_s is not None


def _make_factor(name: str, values: Any) -> Factor:
    """Describe one feature's values as a Factor, with an exponent of 0 for now."""
    low, high = float(values.min()), float(values.max())
    span, seen = high - low, set(values.tolist())
    # The offset makes every value positive. It moves the lowest value to 1, or to less if the range is small,
    # or to more if the values are so large that 1 would be lost in rounding.
    offset = 0 if low > 0 else max(min(1, span / 20) or 1, -low * 1e-9) - low
    leeway = span / 2 if len(seen) >= _MANY_VALUES else 0
    return Factor(name, low, high, leeway, offset, float(np.log(values + offset).mean()), 0, seen == {0, 1})


def _fit_with_fixed_part(design: Any, seconds: Any, fixed_s: float) -> _Fit:
    """Fit the product of powers, given the fixed part of the run time."""
    padded = seconds + SLACK_S
    product = np.maximum(seconds - fixed_s, 1e-3 * padded)
    # Weight each call by the fraction of its time that is not fixed. A call that returned at once then has
    # little effect on the fit.
    share = product / padded
    weights, _ = _stepwise_regression(design * share[:, None], np.log(product) * share)
    # Those weights favour calls that were slow by chance, so fit again with the predicted fractions as
    # weights.
    expected = np.exp(np.einsum("ij,j", design, weights))
    share = np.minimum(expected / (expected + fixed_s + SLACK_S), 2 * share)
    weights, leverage = _stepwise_regression(design * share[:, None], np.log(product) * share)
    errors = np.log(padded / (fixed_s + SLACK_S + np.exp(np.einsum("ij,j", design, weights))))
    score = len(seconds) * math.log(float(np.mean(errors**2)) + _MIN_RELATIVE_ERROR**2)
    score += _MIN_LIKELIHOOD_GAIN * np.count_nonzero(weights[1:]) + 4 * (fixed_s > 0)
    return _Fit(score, fixed_s, weights, errors / (1 - np.minimum(leverage, 0.5)))


def _stepwise_regression(design: Any, target: Any) -> tuple[Any, Any]:
    """Run least squares with forward selection, and return the weights and each row's leverage.

    The first column is always used. Another column is added only if it improves the fit enough.
    """
    rows, columns = design.shape
    both = np.column_stack([design, target])
    matrix = np.einsum("ij,ik->jk", both, both)
    sizes, floor, chosen = matrix.diagonal().copy(), matrix[0, 0] * _MIN_RELATIVE_ERROR**2, [0]
    sweep(matrix, 0)
    while len(chosen) < min(columns, rows // 5):
        remaining = matrix.diagonal()[:-1]
        # This is false for a column that is already chosen, or that duplicates a chosen column.
        is_new = remaining > 1e-8 * sizes[:-1]
        gains = np.where(is_new, matrix[:-1, -1] ** 2 / np.where(is_new, remaining, 1), 0)
        best, unexplained = int(gains.argmax()), max(0, matrix[-1, -1]) + floor
        ratio = unexplained / max(unexplained - gains[best], floor)
        if (rows - len(chosen) - 1) * math.log(ratio) < _MIN_LIKELIHOOD_GAIN:
            break
        sweep(matrix, best)
        chosen.append(best)
    weights = np.zeros(columns)
    weights[chosen] = matrix[chosen, -1]
    return weights, _squared_distances(design[:, chosen], -matrix[np.ix_(chosen, chosen)])


def sweep(matrix: Any, k: int) -> None:
    """Apply the sweep operator, one step of inverting a symmetric matrix in place.

    The rows and columns that have been swept hold the negative of the inverse.
    """
    pivot, column = matrix[k, k], matrix[:, k].copy()
    matrix -= np.outer(column, column) / pivot
    matrix[k, :] = matrix[:, k] = column / pivot
    matrix[k, k] = -1 / pivot


def _squared_distances(points: Any, precision: Any) -> Any:
    """Return each point's squared Mahalanobis distance from the origin."""
    return (np.einsum("ij,jk->ik", points, precision) * points).sum(axis=1)


def _seen_region(logs: Any) -> tuple[list[list[float]], float]:
    """Return `Model.precision` and `Model.max_distance`, which describe the feature combinations seen."""
    matrix = np.einsum("ij,ik->jk", logs, logs) / len(logs)
    # This keeps the matrix invertible if two features have always been equal.
    matrix += np.diag(1e-3 * matrix.diagonal() + 1e-12)
    for k in range(len(matrix)):
        sweep(matrix, k)
    return (-matrix).tolist(), 2 * float(_squared_distances(logs, -matrix).max())
