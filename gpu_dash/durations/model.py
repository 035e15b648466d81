"""The learned model of a function's run time: a fixed part, plus a product of powers of its features."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .bounds import Bound


class Factor(NamedTuple):
    """One feature: the range of its values in the calls so far, and its effect on run time."""

    name: str
    low: float
    high: float
    leeway: float
    """How far a value may be outside `low` to `high` and still get a prediction.

    It is 0 unless the feature has many values and does not affect run time, such as a seed.
    """
    offset: float
    """Added to the value to make it positive before its logarithm is taken."""
    centre: float
    """The mean of `log(value + offset)` over the calls."""
    power: float
    """The feature's exponent. It is 0 if the feature does not affect run time."""
    is_flag: bool
    """True if the only values seen are 0 and 1."""


class Model(NamedTuple):
    calls: int
    """How many calls the model was fitted to."""
    fixed_s: float
    typical_s: float
    """The variable part of the run time when every feature is at its mean, `Factor.centre`."""
    factors: Sequence[Factor]
    precision: Sequence[Sequence[float]]
    """The inverse covariance matrix of the logarithms of the features that vary."""
    max_distance: float
    """A combination of features counts as unseen beyond this squared Mahalanobis distance."""
    bound: Bound

    def predict_s(self, features: Mapping[str, float]) -> float | None:
        """Return the predicted run time, or `None` for features outside the range seen so far."""
        unknown, logs, exponent = dict(features), [], 0.0
        for name, low, high, leeway, offset, centre, power, _ in self.factors:
            value = unknown.pop(name, 0)
            if not low <= value <= high:
                if not low - leeway <= value <= high + leeway:
                    return None
                value = low if value < low else high
            if low < high:
                logs.append(log := math.log(value + offset) - centre)
                exponent += power * log
        # Every feature may be in range while the combination is new: a tall image after only square ones.
        distance = sum(map(operator.mul, logs, [sum(map(operator.mul, row, logs)) for row in self.precision]))
        if distance > self.max_distance or any(unknown.values()):
            return None
        return self.fixed_s + self.typical_s * math.exp(exponent)

    def describe(self) -> str:
        """Return a sentence that describes the model, for the Stats tab."""
        powers = [_describe_power(factor) for factor in self.factors if factor.power and not factor.is_flag]
        flags = [_describe_flag(factor) for factor in self.factors if factor.power and factor.is_flag]
        if powers:
            what = f"{self.fixed_s:.1f} s plus a part" if self.fixed_s >= 0.05 else "a time"
            time = f"A run takes {what} in proportion to " + " \N{MULTIPLICATION SIGN} ".join(powers)
        else:
            time = f"A run takes about {self.fixed_s + self.typical_s:.2g} s"
        time += "".join(flags) if powers or flags else ", and its arguments do not explain the differences"
        margin, cold_start_s, _ = self.bound
        cold = f" and {cold_start_s:.1f} s for a cold start" if cold_start_s >= 0.05 else ""
        return (
            f"{time}; the bound is {margin:.1f} times that, plus {self.bound.run_s(0):.1f} s to spare{cold}."
        )


def _describe_power(factor: Factor) -> str:
    base = f"({factor.name} + {factor.offset:.2g})" if factor.offset else factor.name
    return base if round(factor.power, 1) == 1 else f"{base}^{factor.power:.{1 + (abs(factor.power) < 0.1)}f}"


def _describe_flag(factor: Factor) -> str:
    ratio = ((1 + factor.offset) / factor.offset) ** factor.power
    return f", {ratio:.1f} times as much with {factor.name}"
