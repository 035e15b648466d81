"""Fitting a Model to stored calls.

On logarithms a product of powers is a sum, so this is least squares. A figure is let in only if it explains
clearly more than chance would. It uses no BLAS or LAPACK, whose locks a fork on another thread could strand.
"""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..history import StoredCall
from . import bounds, features
from .bounds import LEAST_CALLS, SLACK_S, Bound
from .model import Factor, Model

_EVIDENCE = 14
"""What a figure must gain, in twice the log-likelihood. One that means nothing does so in 1 fit of 2,000."""
_FIXED_SHARES = (0, 0.25, 0.45, 0.6, 0.72, 0.82, 0.9, 0.96)
"""The fixed part is tried at each of these shares of a short run."""
_MANY_VALUES = 10
_NOISE = 0.003
"""No time is known better than this share of it."""


class _Fit(NamedTuple):
    score: float
    fixed_s: float
    weights: Any
    """The logarithm of the typical product, and then each figure's power."""
    errors: Any
    """Each call's log ratio to what a fit without it would have predicted."""


def fit(calls: Sequence[StoredCall]) -> Model | None:
    """`None` while there are too few. Only calls that ran to their end are samples of the time."""
    whole = [call for call in calls if _is_sample(call)]
    if len(whole) < LEAST_CALLS:
        return None
    each = [json.loads(call.figures or "") for call in whole]
    names = list(dict.fromkeys(name for own in each for name in own))[: 2 * features.MOST]
    values = np.array([[own.get(name, 0) for name in names] for own in each], float)
    factors = [_factor(name, column) for name, column in zip(names, values.T, strict=True)]
    varied = [place for place, factor in enumerate(factors) if factor.low < factor.high]
    logs = np.log(values[:, varied] + [factors[place].offset for place in varied])
    logs -= [factors[place].centre for place in varied]

    seconds = np.array([call.work_s for call in whole])
    design = np.column_stack([np.ones(len(whole)), logs])
    short_s = float(np.sort(seconds)[len(whole) // 20])
    best = min((_fit(design, seconds, short_s * share) for share in _FIXED_SHARES), key=lambda f: f.score)
    for place, power in zip(varied, best.weights[1:].tolist(), strict=True):
        if power:
            factors[place] = factors[place]._replace(power=power, leeway=0)
    model = Model(
        len(whole), best.fixed_s, math.exp(best.weights[0]), factors, *_extent(logs), Bound(1, 0, 0)
    )
    foreseen = ((seconds + SLACK_S) / np.exp(best.errors) - SLACK_S).tolist()
    others = [call for call in calls if not _is_sample(call)]
    foreseen += [model.predict_s(json.loads(call.figures)) if call.figures else None for call in others]
    return model._replace(bound=bounds.calibrate(whole + others, foreseen))


def _is_sample(call: StoredCall) -> bool:
    return call.outcome == "ok" and call.figures is not None and call.run_s is not None


def _factor(name: str, values: Any) -> Factor:
    low, high = float(values.min()), float(values.max())
    span, seen = high - low, set(values.tolist())
    # The step from the lowest value is 1, unless that is too coarse for a fraction or lost in a huge number.
    offset = 0 if low > 0 else max(min(1, span / 20) or 1, -low * 1e-9) - low
    leeway = span / 2 if len(seen) >= _MANY_VALUES else 0
    return Factor(name, low, high, leeway, offset, float(np.log(values + offset).mean()), 0, seen == {0, 1})


def _fit(design: Any, seconds: Any, fixed_s: float) -> _Fit:
    padded = seconds + SLACK_S
    product = np.maximum(seconds - fixed_s, 1e-3 * padded)
    # A call counts by the share of its time that the product is, so one that returned at once barely does.
    share = product / padded
    weights, _ = _stepwise(design * share[:, None], np.log(product) * share)
    # That favours calls that were slow by chance. So fit again, by the shares that were to be expected.
    expected = np.exp(np.einsum("ij,j", design, weights))
    share = np.minimum(expected / (expected + fixed_s + SLACK_S), 2 * share)
    weights, leverage = _stepwise(design * share[:, None], np.log(product) * share)
    errors = np.log(padded / (fixed_s + SLACK_S + np.exp(np.einsum("ij,j", design, weights))))
    score = len(seconds) * math.log(float(np.mean(errors**2)) + _NOISE**2)
    score += _EVIDENCE * np.count_nonzero(weights[1:]) + 4 * (fixed_s > 0)
    return _Fit(score, fixed_s, weights, errors / (1 - np.minimum(leverage, 0.5)))


def _stepwise(design: Any, target: Any) -> tuple[Any, Any]:
    """Least squares on the first column and on those that earn a place. Gives the weights and leverages."""
    rows, columns = design.shape
    both = np.column_stack([design, target])
    table = np.einsum("ij,ik->jk", both, both)
    sizes, floor, chosen = table.diagonal().copy(), table[0, 0] * _NOISE**2, [0]
    _sweep(table, 0)
    while len(chosen) < min(columns, rows // 5):
        left = table.diagonal()[:-1]
        is_new = left > 1e-8 * sizes[:-1]  # A column that is swept, or repeats one, has nothing left.
        gains = np.where(is_new, table[:-1, -1] ** 2 / np.where(is_new, left, 1), 0)
        best, unexplained = int(gains.argmax()), max(0, table[-1, -1]) + floor
        ratio = unexplained / max(unexplained - gains[best], floor)
        if (rows - len(chosen) - 1) * math.log(ratio) < _EVIDENCE:
            break
        _sweep(table, best)
        chosen.append(best)
    weights = np.zeros(columns)
    weights[chosen] = table[chosen, -1]
    return weights, _distances(design[:, chosen], -table[np.ix_(chosen, chosen)])


def _sweep(table: Any, at: int) -> None:
    """One step of inverting a symmetric table in place. The swept rows and columns hold minus the inverse."""
    pivot, column = table[at, at], table[:, at].copy()
    table -= np.outer(column, column) / pivot
    table[at, :] = table[:, at] = column / pivot
    table[at, at] = -1 / pivot


def _distances(points: Any, precision: Any) -> Any:
    return (np.einsum("ij,jk->ik", points, precision) * points).sum(axis=1)


def _extent(logs: Any) -> tuple[list[list[float]], float]:
    table = np.einsum("ij,ik->jk", logs, logs) / len(logs)
    table += np.diag(1e-3 * table.diagonal() + 1e-12)  # Two figures may always have been equal.
    for at in range(len(table)):
        _sweep(table, at)
    return (-table).tolist(), 2 * float(_distances(logs, -table).max())
