"""Computes roll-ups: the totals of each function's calls in each time slot.

Charts read the roll-ups, so their cost does not grow with the number of calls.
"""

from __future__ import annotations

import collections
import hashlib
import math
import operator
import re
import struct
from collections.abc import Iterable, Sequence
from typing import Any

from ..core.records import OUTCOMES, SOURCES
from .rows import SLOT_RETENTION_S, StoredCall, held_s, slots_containing

SUMS = (
    "calls",
    *OUTCOMES,
    *SOURCES,
    *("ran", "wait_s", "startup_s", "run_s"),
    *("in_worker", "cold"),
    *("outputs", "first_output_s"),
    *("gpu_s", "wasted_gpu_s", "cpu_s", "wasted_cpu_s"),
    *("reservations", "requested_s"),
)
"""A call with an unknown outcome or source is in "calls", but not in the sum for any outcome or source."""
MAXIMA = ("peak_memory_mb", "memory_limit_mb", "time_limit_s")
NO_MAXIMUM = -1.0
"""The stored maximum when no call had a value."""

_BIN_GROWTH = 1.03
"""Run times go in a histogram. Each bin is this much wider than the last, so a bin's middle is within 1.5 %
of any time in it."""
_FIRST_BIN_S = 1e-6
_LAST_BIN = 1023
_BINS_PER_LOG = 1 / math.log(_BIN_GROWTH)

_RULES_VERSION = 1
"""Increase this when you change how a call is counted or grouped. A new sum or outcome does not need it."""
LAYOUT = hashlib.sha256(
    repr((_RULES_VERSION, SUMS, MAXIMA, SLOT_RETENTION_S, _BIN_GROWTH, _FIRST_BIN_S, _LAST_BIN)).encode()
).hexdigest()[:16]
"""A hash of the fields and rules of the roll-ups (stored totals). They are rebuilt when it changes."""

_FIGURES = struct.Struct(f"<{len(SUMS) + len(MAXIMA)}d")
_BIN = struct.Struct("<HI")
_FRAME = re.compile(r'^  File "(.*)", line (\d+), in (.*)$', re.MULTILINE)
_LIBRARY = re.compile(r"-packages[/\\]|[/\\]lib[/\\]python3|^<frozen")


def bin_middle_s(bin_number: int) -> float:
    return float(_FIRST_BIN_S * _BIN_GROWTH ** (bin_number + 0.5))


class SlotTotals:
    """The sums, the maxima and the histogram of run times of one function's calls in one time slot."""

    def __init__(self) -> None:
        self.sums = dict.fromkeys(SUMS, 0.0)
        self.maxima = [NO_MAXIMUM] * len(MAXIMA)
        self.run_times: dict[int, int] = collections.defaultdict(int)

    def add_calls(self, calls: Sequence[StoredCall]) -> None:
        sums = self.sums
        sums["calls"] += len(calls)
        for index, name in enumerate(MAXIMA):
            values = [value for value in map(operator.attrgetter(name), calls) if value is not None]
            self.maxima[index] = max([self.maxima[index], *values])
        for call in calls:
            if call.outcome in OUTCOMES:
                sums[call.outcome] += 1
            if call.source in SOURCES:
                sums[call.source] += 1
            if call.first_output_s is not None:
                sums["outputs"] += 1
                sums["first_output_s"] += call.first_output_s
            if (run_s := call.run_s) is None:
                continue
            held = "cpu_s" if call.device == "cpu" else "gpu_s"
            sums["ran"] += 1
            sums["wait_s"] += call.wait_s or 0
            sums["run_s"] += run_s
            sums[held] += held_s(call)
            if call.outcome not in ("ok", "cancelled"):
                sums[f"wasted_{held}"] += held_s(call)
            if call.cold is not None:
                sums["in_worker"] += 1
                sums["cold"] += call.cold
                sums["startup_s"] += call.startup_s or 0
            if call.requested_s is not None and call.fallback_reason is None:
                sums["reservations"] += 1
                sums["requested_s"] += call.requested_s
            number = int(math.log(run_s / _FIRST_BIN_S) * _BINS_PER_LOG) if run_s > _FIRST_BIN_S else 0
            self.run_times[number if number < _LAST_BIN else _LAST_BIN] += 1

    def merge(self, other: SlotTotals) -> None:
        for name, value in other.sums.items():
            if value:
                self.sums[name] += value
        self.maxima = list(map(max, self.maxima, other.maxima))
        for number, count in other.run_times.items():
            self.run_times[number] += count

    def pack(self) -> tuple[bytes, bytes]:
        """Return the `figures` and `run_times` columns of the `tallies` table."""
        bins = b"".join(map(_BIN.pack, self.run_times, self.run_times.values()))
        return _FIGURES.pack(*self.sums.values(), *self.maxima), bins

    @classmethod
    def unpack(cls, figures: bytes, run_times: bytes) -> SlotTotals:
        """Decode the columns that `pack` returns. Raises struct.error if one has the wrong length."""
        totals, values = cls(), _FIGURES.unpack(figures)
        totals.sums, totals.maxima = dict(zip(SUMS, values, strict=False)), list(values[len(SUMS) :])
        totals.run_times.update(_BIN.iter_unpack(run_times))
        return totals


def slot_totals(calls: Iterable[StoredCall], now: float) -> dict[tuple[int, int, str], SlotTotals]:
    """Return the totals of these calls, by slot width, slot start and function."""
    # Each call is counted once, in its narrowest slot. That slot's totals are then added to the wider ones.
    groups: dict[tuple[int, float, str], list[StoredCall]] = collections.defaultdict(list)
    kept_since = [(width, now - kept_s) for width, kept_s in SLOT_RETENTION_S.items()]
    for call in calls:
        at = call.started_at
        for width, since in kept_since:
            if at >= since:
                groups[width, at // width, call.function].append(call)
                break
    totals: dict[tuple[int, int, str], SlotTotals] = collections.defaultdict(SlotTotals)
    for (_, _, function), group in groups.items():
        narrowest = SlotTotals()
        narrowest.add_calls(group)
        for width, start in slots_containing(group[0].started_at, now):
            totals[width, start, function].merge(narrowest)
    return totals


def failure_rows(calls: Iterable[StoredCall], now: float) -> list[tuple[Any, ...]]:
    """Return the rows of the `failures` table for these calls."""
    groups: dict[tuple[Any, ...], tuple[int, float, str]] = {}
    for call in sorted((call for call in calls if call.outcome != "ok"), key=lambda call: call.started_at):
        cause = call.function, call.outcome, call.error_type or "", error_location(call)
        for slot in slots_containing(call.started_at, now):
            groups[slot + cause] = groups.get(slot + cause, (0,))[0] + 1, call.started_at, call.id
    return [key + count_and_latest for key, count_and_latest in groups.items()]


def error_location(call: StoredCall) -> str:
    """Return the innermost line of the app's own code in a call's traceback, or "" if there is none.

    A call that was stopped, for example by its time limit, gets "", because the line that it was on is not
    the cause.
    """
    frames = _FRAME.findall(call.traceback or "") if call.outcome in ("error", "rejected") else []
    if not frames:
        return ""
    path, line, function = ([frame for frame in frames if not _LIBRARY.search(frame[0])] or frames)[-1]
    file_name = path.replace("\\", "/").rpartition("/")[2]
    return f"{file_name}:{line} in {function}"
