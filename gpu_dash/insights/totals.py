"""Defines `Totals`, and adds up rows of roll-ups with NumPy."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..history import rollups
from ..history.kinds import Kind
from ..history.selection import NOT_FAULTS
from ..history.slot_reads import PackedRows

PERCENTILES = (50, 95, 99)

_BIN = np.dtype([("number", "<u2"), ("count", "<u4")])
_KIND = np.dtype([("number", "<u4"), ("count", "<u4")])
_FIGURES = np.dtype(
    [
        ("counts", "<u4", len(rollups.COUNTS)),
        ("seconds", "<f8", len(rollups.SECONDS)),
        ("maxima", "<f8", len(rollups.MAXIMA)),
    ]
)


class Totals(NamedTuple):
    """The totals of a set of calls. A maximum or a percentile is `None` if no call had a value for it."""

    outcomes: dict[str, int]
    """The number of calls with each outcome that occurs. One may be known only to a later version."""
    sums: dict[str, float]
    maxima: dict[str, float | None]
    percentiles: tuple[float | None, ...]

    def call_count(self) -> int:
        return int(self.sums["calls"])

    def count_with(self, outcome: str) -> int:
        return self.outcomes.get(outcome, 0)

    def mean(self, total: str, among: str) -> float | None:
        return self.sums[total] / self.sums[among] if self.sums[among] else None

    @property
    def faults(self) -> int:
        """The number of failed calls that the visitor did not cause. Unknown outcomes are included."""
        return self.call_count() - sum(map(self.count_with, NOT_FAULTS))

    @property
    def success_share(self) -> float | None:
        counted = self.count_with("ok") + self.faults
        return self.count_with("ok") / counted if counted else None


class KindCounts:
    """How many calls of each kind the rows have. Each array has one entry for each row and kind in it."""

    def __init__(self, rows: PackedRows) -> None:
        entries = np.frombuffer(rows.kinds, _KIND)
        self.lengths = np.array(rows.kind_bytes, int) // _KIND.itemsize
        self.numbers, self.counts = entries["number"].astype(int), entries["count"].astype(float)

    def label(self, names: dict[int, str]) -> tuple[list[str], Any]:
        """Return the distinct values of `names`, sorted, and the index of each entry's name among them.

        `names` maps the number of a kind to a name. A kind without a name gets the index after the last.
        """
        distinct = {name: index for index, name in enumerate(sorted(set(names.values())))}
        indexes = np.full(max([self.numbers.max(initial=0), *names]) + 1, len(distinct))
        indexes[[*names]] = [distinct[name] for name in names.values()]
        return [*distinct], indexes[self.numbers]

    def table(self, groups: Any, count: int, labels: Any, label_count: int) -> Any:
        """Return the number of calls for each group of rows and each label that `label` returned."""
        cells = np.repeat(groups * (label_count + 1), self.lengths) + labels
        calls = np.bincount(cells, self.counts, count * (label_count + 1)).astype(int)
        return calls.reshape(count, label_count + 1)[:, :-1]


class RowArrays:
    """Rows of roll-ups as NumPy arrays, to be added up for each step and each function."""

    def __init__(self, rows: PackedRows, step_count: int, kinds: dict[int, Kind]) -> None:
        self._kinds, self._step_count = KindCounts(rows), step_count
        self._outcome_names, self._outcomes = self._kinds.label({n: k.outcome for n, k in kinds.items()})
        self._names, labels = self._kinds.label({number: kind.function for number, kind in kinds.items()})
        self._functions = labels[self._kinds.lengths.cumsum() - self._kinds.lengths]
        self._steps = np.array(rows.steps, int)
        figures = _figures(rows)
        # Each figure gets a row of its own, which is the layout that NumPy adds up fastest.
        self._sums = np.concatenate([figures["counts"].T, figures["seconds"].T], dtype=float)
        self._maxima = figures["maxima"]
        bins = np.frombuffer(rows.run_times, _BIN)
        self._bins, self._bin_counts = bins["number"], bins["count"].astype(float)
        self._bin_lengths = np.array(rows.run_time_bytes, int) // _BIN.itemsize
        self._bin_span = int(self._bins.max(initial=0)) + 1

    def by_step_and_whole(self) -> tuple[list[Totals], Totals]:
        outcomes, sums, maxima, histograms = self._add_up(self._steps, self._step_count)
        *by_step, whole = self._totals(
            np.vstack([outcomes, outcomes.sum(axis=0)]),
            np.vstack([sums, sums.sum(axis=0)]),
            np.vstack([maxima, maxima.max(axis=0)]),
            np.vstack([histograms, histograms.sum(axis=0)]),
        )
        return by_step, whole

    def by_function(self) -> dict[str, Totals]:
        """Return the totals of each function that has a call."""
        each = self._totals(*self._add_up(self._functions, len(self._names) + 1))
        return {name: totals for name, totals in zip(self._names, each, strict=False) if totals.call_count()}

    def memory(self, functions: list[str]) -> dict[str, list[tuple[float | None, float | None]]]:
        """Return the peak memory and the memory limit of each of `functions` in each step."""
        cells = self._functions * self._step_count + self._steps
        maxima = self._maxima_by(cells, (len(self._names) + 1) * self._step_count)[:, :2]
        steps = dict(zip(self._names, maxima.reshape(-1, self._step_count, 2), strict=False))
        return {name: [(_known(a), _known(b)) for a, b in steps[name].tolist()] for name in functions}

    def _add_up(self, groups: Any, count: int) -> tuple[Any, Any, Any, Any]:
        """Return the outcomes, sums, maxima and histograms of `count` groups. Each row has a group number."""
        cells = np.repeat(groups * self._bin_span, self._bin_lengths)
        cells += self._bins
        return (
            self._kinds.table(groups, count, self._outcomes, len(self._outcome_names)),
            np.array([np.bincount(groups, figure, count) for figure in self._sums], float).T,
            self._maxima_by(groups, count),
            np.bincount(cells, self._bin_counts, count * self._bin_span).reshape(count, self._bin_span),
        )

    def _maxima_by(self, groups: Any, count: int) -> Any:
        maxima = np.full((count, len(rollups.MAXIMA)), rollups.NO_MAXIMUM)
        if len(groups):
            order = groups.argsort(kind="stable")
            firsts = np.flatnonzero(np.diff(groups[order], prepend=-1))
            maxima[groups[order[firsts]]] = np.maximum.reduceat(self._maxima[order], firsts)
        return maxima

    def _totals(self, outcomes: Any, sums: Any, maxima: Any, histograms: Any) -> list[Totals]:
        each = zip(outcomes.tolist(), sums.tolist(), maxima.tolist(), _percentiles(histograms), strict=True)
        return [
            Totals(
                {name: calls for name, calls in zip(self._outcome_names, counts, strict=True) if calls},
                dict(zip(rollups.SUMS, own_sums, strict=True)),
                dict(zip(rollups.MAXIMA, map(_known, own_maxima), strict=True)),
                percentiles,
            )
            for counts, own_sums, own_maxima, percentiles in each
        ]


def _figures(rows: PackedRows) -> Any:
    """Return the rows' figures, with the zero bytes that their masks leave out."""
    masks = np.frombuffer(rows.masks, np.uint8).reshape(-1, rollups.MASK_BYTES)
    is_stored = np.unpackbits(masks, axis=1, count=_FIGURES.itemsize).view(bool).ravel()
    figures = np.zeros(len(is_stored), np.uint8)
    figures[is_stored] = np.frombuffer(rows.figures, np.uint8)
    return figures.view(_FIGURES)


def _percentiles(histograms: Any) -> list[tuple[float | None, ...]]:
    """Return the percentiles of run time in each histogram, by the nearest-rank method."""
    lowest = int(histograms.any(axis=0).argmax())
    up_to = histograms[:, lowest:].cumsum(axis=1)
    found = [(100 * up_to >= percent * up_to[:, -1:]).argmax(axis=1).tolist() for percent in PERCENTILES]
    return [
        tuple(rollups.bin_middle_s(lowest + number) if calls else None for number in numbers)
        for calls, *numbers in zip(up_to[:, -1].tolist(), *found, strict=True)
    ]


def _known(maximum: float) -> float | None:
    return None if maximum == rollups.NO_MAXIMUM else maximum
