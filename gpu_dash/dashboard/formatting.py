"""Formats and colours outcomes and numbers, so that they look the same everywhere in the dashboard."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

DASH = "\N{EN DASH}"

# The common outcomes take Okabe and Ito's colour-blind-safe palette. Most others take Paul Tol's muted one.
# A colour is always shown with the outcome's name.
COLOURS: dict[str, str] = {
    "ok": "#009e73",
    "error": "#d55e00",
    "time_limit": "#e69f00",
    "memory_limit": "#cc79a7",
    "busy": "#56b4e9",
    "quota_exceeded": "#0072b2",
    "cancelled": "#999999",
    "rejected": "#ddcc77",
    "out_of_memory": "#aa4499",
    "illegal_duration": "#6655bb",
    "no_gpu": "#f0a58f",
    "reservation_exceeded": "#999933",
    "unpicklable": "#cc6677",
    "worker_died": "#b02a4c",
    "platform_error": "#8c6d4f",
    "queue_full": "#88a0e8",
}
_UNKNOWN_OUTCOME_COLOUR = "#5f6b7a"

SERIES = ("#7c6fe0", "#3d9bd1", "#c9862b", "#44aa99", "#cc6677", "#7a8b99")
"""The colours of things that are not outcomes: functions, devices and phases."""
PHASE_COLOURS = {
    "Gradio's queue": SERIES[2],
    "wait": "#a7b0bb",
    "cold start": SERIES[1],
    "run": SERIES[0],
    "overhead": SERIES[3],
}
_COMPARISONS = {
    "same": "no clear change",
    "unclear": "varies too much to tell",
    "too_few": "too few calls to tell",
}
_SOURCES = {"browser": "browser", "api": "API", "mcp": "MCP", "python": "Python"}


def colour(outcome: str) -> str:
    return COLOURS.get(outcome, _UNKNOWN_OUTCOME_COLOUR)


def outcome(value: str) -> str:
    return value.replace("_", " ").replace("gpu", "GPU")


def source(value: str) -> str:
    return _SOURCES.get(value, value)


def count(value: float) -> str:
    return f"{value:,.0f}"


def amount(value: float) -> str:
    """Return a number of seconds without its unit, with a decimal only if the number is small."""
    return count(value) if value >= 10 or value < 0.05 else f"{value:.1f}"


def seconds(value: float | None) -> str:
    if value is None:
        return DASH
    if value == math.inf:
        return "no limit"
    if value < 0.9995:
        return "under 1 ms" if 0 < value < 0.0005 else f"{value * 1000:.0f} ms"
    return f"{value:.1f} s".replace(".0 ", " ") if value < 100 else f"{value:,.0f} s"


def difference(value: float) -> str:
    """Return a change in seconds, with its sign."""
    return "0 ms" if abs(value) < 0.0005 else ("+" if value > 0 else "\N{MINUS SIGN}") + seconds(abs(value))


def megabytes(value: float | None) -> str:
    if value is None:
        return DASH
    return f"{value:,.0f} MB" if value < 10_240 else f"{value / 1024:,.1f} GB"


def percent(share: float | None) -> str:
    """Return a fraction as a percentage, rounded down so that 99.99 % never shows as 100 %."""
    return DASH if share is None else f"{math.floor(1000 * share + 1e-9) / 10:g} %"


def money(amount: float | None) -> str:
    """Return an amount in the currency of `price_per_hour`, which has no symbol."""
    if amount is None:
        return DASH
    return "under 0.01" if amount < 0.005 else f"{amount:,.2f}"


def hours(seconds: float) -> str:
    return f"{seconds / 60:.1f} min" if seconds < 3600 else f"{seconds / 3600:,.1f} h"


def comparison(verdict: str) -> str:
    return _COMPARISONS.get(verdict, verdict)


def period(seconds: int) -> str:
    units = ((86_400, "day"), (3600, "h"), (60, "min"), (1, "s"))
    size, unit = next((size, unit) for size, unit in units if seconds >= size)
    return unit if seconds == size == 86_400 else f"{seconds / size:g} {unit}"


FILTERS: dict[str, Callable[[Any], str]] = {
    "amount": amount,
    "colour": colour,
    "comparison": comparison,
    "difference": difference,
    "hours": hours,
    "megabytes": megabytes,
    "money": money,
    "number": count,
    "outcome": outcome,
    "percent": percent,
    "seconds": seconds,
    "source": source,
}
"""The functions that templates can use as filters."""
