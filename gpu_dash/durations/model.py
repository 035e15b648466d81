"""What has been learnt of a function's time: a fixed part, and a product of powers of its figures."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .bounds import Bound


class Factor(NamedTuple):
    """One figure, as the calls so far have had it."""

    name: str
    low: float
    high: float
    leeway: float
    """How far outside that range it may be. Only one that makes no difference, like a seed, gets any."""
    offset: float
    """Added to it, so that it has a logarithm."""
    centre: float
    """The mean of those logarithms."""
    power: float
    is_flag: bool


class Model(NamedTuple):
    calls: int
    fixed_s: float
    typical_s: float
    """The product, with every figure at its centre."""
    factors: Sequence[Factor]
    precision: Sequence[Sequence[float]]
    farthest: float
    """The squared distance from the centre, by `precision`, beyond which a mix of figures is new."""
    bound: Bound

    def predict_s(self, figures: Mapping[str, float]) -> float | None:
        """`None` for an input outside the range seen."""
        unknown, logs, exponent = dict(figures), [], 0.0
        for name, low, high, leeway, offset, centre, power, _ in self.factors:
            value = unknown.pop(name, 0)
            if not low <= value <= high:
                if not low - leeway <= value <= high + leeway:
                    return None
                value = low if value < low else high
            if low < high:
                logs.append(log := math.log(value + offset) - centre)
                exponent += power * log
        # Each figure can be in its range and the mix be new: a tall image, where all so far were square.
        distance = sum(map(operator.mul, logs, [sum(map(operator.mul, row, logs)) for row in self.precision]))
        if distance > self.farthest or any(unknown.values()):
            return None
        return self.fixed_s + self.typical_s * math.exp(exponent)

    def sentence(self) -> str:
        powers = [_power(factor) for factor in self.factors if factor.power and not factor.is_flag]
        flags = [_flag(factor) for factor in self.factors if factor.power and factor.is_flag]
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


def _power(factor: Factor) -> str:
    base = f"({factor.name} + {factor.offset:.2g})" if factor.offset else factor.name
    return base if round(factor.power, 1) == 1 else f"{base}^{factor.power:.{1 + (abs(factor.power) < 0.1)}f}"


def _flag(factor: Factor) -> str:
    ratio = ((1 + factor.offset) / factor.offset) ** factor.power
    return f", {ratio:.1f} times as much with {factor.name}"
