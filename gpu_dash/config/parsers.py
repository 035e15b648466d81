"""Parses numbers, sizes, times and booleans as people write them. A bad value raises ValueError."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Mapping
from datetime import timedelta

_SECONDS_PER_UNIT = {"": 1, "ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_MB_PER_UNIT = {"": 1, "m": 1, "mb": 1, "mib": 1, "g": 1024, "gb": 1024, "gib": 1024}
_QUANTITY = re.compile(r"([+-]?(?:\d+(?:\.\d*)?|\.\d+|inf))\s*([a-z]*)")
_TRUE_WORDS = ("1", "t", "true", "y", "yes", "on")
_FALSE_WORDS = ("0", "f", "false", "n", "no", "off")


def seconds(value: object, *, zero: bool = False) -> float:
    """Parse a positive time, such as 90 or "2m", which may be infinite. With `zero`, 0 is allowed too."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    amount = _parse_quantity(value, _SECONDS_PER_UNIT)
    if not (amount > 0 or (zero and amount == 0)):
        minimum = "0 or more" if zero else "above 0"
        raise ValueError(f'must be a number of seconds {minimum}, such as 90 or "2m"')
    return amount


def finite_seconds(value: object, *, zero: bool = False) -> float:
    if (amount := seconds(value, zero=zero)) == math.inf:
        raise ValueError("must be finite")
    return amount


def megabytes(value: object, *, zero: bool = False) -> float:
    amount = _parse_quantity(value, _MB_PER_UNIT)
    if not (0 < amount < math.inf or (zero and amount == 0)):
        raise ValueError('must be a number of MB above 0, such as 512 or "4GB"')
    return amount


def gigabytes(value: object) -> float:
    amount = _parse_quantity(value, {unit: size / 1024 for unit, size in _MB_PER_UNIT.items()} | {"": 1})
    if not 0 < amount < math.inf:
        raise ValueError('must be a number of GB above 0, such as 12 or "512MB"')
    return amount


def factor(value: object) -> float:
    amount = _parse_quantity(value, {"": 1, "x": 1})
    if not 0 < amount < 1e6:
        raise ValueError("must be a number above 0, such as 0.5 or 2")
    return amount


def price(value: object) -> float:
    amount = _parse_quantity(value.strip("$€£ ") if isinstance(value, str) else value, {"": 1})
    if not 0 < amount < 1e9:
        raise ValueError("must be a number above 0, with a dot before its decimals, such as 0.80")
    return amount


def count(value: object, *, minimum: int = 1) -> int:
    amount = _parse_quantity(value, {"": 1})
    if not (minimum <= amount < math.inf and amount == int(amount)):
        raise ValueError(f"must be a whole number, {minimum} or more")
    return int(amount)


def switch(value: object) -> bool:
    """Parse a boolean, such as true, "yes", "off" or 0."""
    word = str(value).strip().lower()
    if word not in _TRUE_WORDS + _FALSE_WORDS:
        raise ValueError("must be true or false")
    return word in _TRUE_WORDS


def _parse_quantity(value: object, units: Mapping[str, float]) -> float:
    """Convert a number, or text with a unit, to the unit that has the factor 1 in `units`.

    An invalid value gives NaN, which fails every range check that the callers make.
    """
    if isinstance(value, str):
        match = _QUANTITY.fullmatch(value.strip().lower())
        if match is None or match[2] not in units:
            return math.nan
        value = float(match[1]) * units[match[2]]
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return math.nan
    try:
        amount = float(value)
    except OverflowError:
        return math.nan
    return int(amount) if amount.is_integer() else amount
