"""Finds which figure of the arguments drives time or memory, and which figures failed calls share."""

from __future__ import annotations

import bisect
import contextlib
import functools
import json
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...durations.features import Features
from ...history import Store
from ...history.selection import Selection

_MIN_CALLS = 5
_MIN_CORRELATION = 0.3
_MIN_T_STATISTIC = 4
"""With 30 calls, an unrelated figure reaches this by chance in about 1 case of 2,500."""
_COMPARED_CALLS = 100
_FIRST_CALLS = 15
"""What a group's latest few calls do not share, the group does not either. So those are read first."""
_MAX_TRAITS = 3
_MIN_CALLS_FOR_A_BOUND = 3
_MAX_CHANCE = 0.05
"""A trait is left out if it is so common in successes that the failures could share it by this chance."""

_LATEST_OF_KINDS = """kinds CROSS JOIN calls ON calls.rowid IN (
    SELECT rowid FROM calls WHERE kind = number AND started_at >= :since AND started_at < :until
    ORDER BY started_at DESC LIMIT :limit
) WHERE """


def read_figures(stored: str | None) -> Features:
    """Return a stored call's figures. Anything that is not a finite number is left out."""
    with contextlib.suppress(ValueError, AttributeError, OverflowError):
        items = json.loads(stored or "{}").items()
        return {
            name: value for name, value in items if isinstance(value, int | float) and math.isfinite(value)
        }
    return {}


def number(value: float) -> str:
    return f"{value:,.0f}" if value == int(value) and abs(value) < 1e15 else f"{value:,.6g}"


def best_explanation(figures: Sequence[Features], values: Sequence[float]) -> str | None:
    """Return the name of the figure that `values` follow most closely, by rank, if they follow any."""
    if len(values) < _MIN_CALLS or len(set(values)) < 2:
        return None
    ranks, strengths = _ranks(values), {}
    for name in dict.fromkeys(name for each in figures for name in each):
        if len(set(column := [each.get(name, 0) for each in figures])) > 1:
            strengths[name] = abs(statistics.correlation(_ranks(column), ranks))
    best = max(strengths, key=strengths.__getitem__, default=None)
    if best is None or (strength := strengths[best]) < _MIN_CORRELATION:
        return None
    return best if strength**2 * (len(values) - 2) >= _MIN_T_STATISTIC**2 * (1 - strength**2) else None


def _ranks(values: Sequence[float]) -> list[int]:
    """Return twice each value's rank. Equal values get the mean of their ranks."""
    ordered = sorted(values)
    return [bisect.bisect_left(ordered, value) + bisect.bisect_right(ordered, value) for value in values]


class _Trait(NamedTuple):
    successes: int
    """How many successful calls have it too."""
    is_bound: bool
    """A bound is fitted to the failures, so it is weaker evidence than a value that they all had."""
    text: str


class SharedInputs:
    """Says what the selected calls of a failure group have in common, and successful calls do not."""

    def __init__(self, store: Store, selection: Selection) -> None:
        self._store, self._selection = store, selection
        self._successes: dict[str, list[Features]] = {}

    def describe(self, function: str, group: str) -> str | None:
        """Return a sentence such as "All 14 had width = 100 (0 of 80 successful calls did)."."""
        read = functools.partial(self._latest, "substr(key, 1, 12) = :name", group, self._selection.since)
        failed, is_whole_group = read(_FIRST_CALLS)
        if len(failed) == _FIRST_CALLS and not any(_shared_traits(failed, self._successes_of(function))):
            return None
        if not is_whole_group:
            failed, is_whole_group = read(_COMPARED_CALLS)
        if len(failed) < 2:
            return None
        successes = self._successes_of(function)
        traits = sorted(_shared_traits(failed, successes), key=lambda trait: trait[:2])[:_MAX_TRAITS]
        if not traits:
            return None
        subject = f"All {len(failed):,}" if is_whole_group else f"The latest {len(failed):,} all"
        if not successes:
            return f"{subject} had {', '.join(text for *_, text in traits)}. No call has succeeded."
        parts = (
            f"{text} ({count:,} of {len(successes):,} successful calls did)" for count, _, text in traits
        )
        return f"{subject} had {', and '.join(parts)}."

    def _successes_of(self, function: str) -> list[Features]:
        if function not in self._successes:
            condition = "kinds.function = :name AND kinds.outcome = 'ok'"
            self._successes[function] = self._latest(condition, function, 0, _COMPARED_CALLS)[0]
        return self._successes[function]

    def _latest(self, of_kinds: str, name: str, since: float, limit: int) -> tuple[list[Features], bool]:
        """Return the figures of the latest calls of some kinds, and whether those are all of the calls."""
        values = {"name": name, "since": since, "until": self._selection.until, "limit": limit}
        rows = self._store.table("started_at, figures", _LATEST_OF_KINDS + of_kinds, **values)
        latest = sorted((row for row in rows if row[1] is not None), reverse=True)[:limit]
        return [read_figures(figures) for _, figures in latest], len(latest) == len(rows) < limit


def _shared_traits(failed: list[Features], successes: list[Features]) -> Iterator[_Trait]:
    """Yield each thing that is true of all the failed calls, and of few successes."""
    for name in failed[0]:
        values = [each[name] for each in failed if name in each]
        if len(values) < len(failed):
            continue
        low, high = min(values), max(values)
        others = [each.get(name, 0) for each in successes]
        if low == high:
            count, text = others.count(low), f"{name} = {number(low)}"
        elif others and len(values) >= _MIN_CALLS_FOR_A_BOUND:
            count, text = min(
                (sum(other >= low for other in others), f"{name} ≥ {number(low)}"),
                (sum(other <= high for other in others), f"{name} ≤ {number(high)}"),
            )
            # A bound is chosen to fit the failures, so it must leave out nearly every success.
            if count > _MAX_CHANCE * len(others) or math.comb(len(values) + len(others), len(values)) < 100:
                continue
        else:
            continue
        if not others or (count <= len(others) / 2 and (count / len(others)) ** len(values) <= _MAX_CHANCE):
            yield _Trait(count, low != high, text)
