"""Computes roll-ups: the totals of the calls in each time slot, by function and outcome.

Charts read the roll-ups, so their cost does not grow with the number of calls.
"""

from __future__ import annotations

import collections
import hashlib
import itertools
import math
import operator
import struct
from collections.abc import Iterable

from ..core.clock import DAY_S
from ..core.records import SOURCES
from .rows import StoredCall, call_count, held_s
from .selection import NOT_FAULTS

WIDTHS = (5, 300, 1800, 10_800, DAY_S)
"""The widths of the slots, in seconds. Each divides the next."""
NARROWEST_KEPT_S = 4 * 3600
"""How long the narrowest slots are kept. The others are kept as long as their calls."""

ANY_FAILURE, ANY_FAULT = "* failures", "* faults"
COMBINED_FROM_WIDTH = 1800
"""A slot of at least this width also has the rows `ANY_FAILURE` and `ANY_FAULT` for each function.

A wide slot of a busy app has nearly every outcome. These rows save reading one row for each.
"""

COUNTS = (
    *("calls", *SOURCES, "ran", "in_worker", "cold", "outputs"),
    *("reservations", "queued", "waited", "overlapped"),
)
"""A call with an unknown source is in "calls", but not in the count for any source."""
SECONDS = (
    *("wait_s", "startup_s", "run_s", "first_output_s", "requested_s", "queue_s", "whole_wait_s"),
    *("gpu_s", "wasted_gpu_s", "cpu_s", "wasted_cpu_s"),
)
SUMS = (*COUNTS, *SECONDS)
MAXIMA = ("peak_memory_mb", "memory_limit_mb", "time_limit_s", "run_s", "whole_wait_s")
NO_MAXIMUM = -1.0
"""The stored maximum when no call had a value."""
FIELDS_READ = (
    *("function", "outcome", "source", "device", "cold", "fallback_reason", "requested_s", "repeats"),
    *("started_at", "queue_s", "wait_s", "startup_s", "run_s", "overhead_s", "first_output_s"),
    *("peak_memory_mb", "memory_shared", "memory_limit_mb", "time_limit_s"),
)
"""The fields of a call that the roll-ups depend on, apart from its kind."""

_BIN_GROWTH = 1.03
"""Run times go in a histogram. Each bin is this much wider than the last, so a bin's middle is within 1.5 %
of any time in it."""
_FIRST_BIN_S = 1e-6
_LAST_BIN = 1023
_BINS_PER_LOG = 1 / math.log(_BIN_GROWTH)

_RULES_VERSION = 8
"""Increase this when you change how a call is counted or grouped. A new sum or outcome does not need it."""
_RULES = (_RULES_VERSION, SUMS, MAXIMA, WIDTHS, NOT_FAULTS, _BIN_GROWTH, _FIRST_BIN_S, _LAST_BIN)
LAYOUT = hashlib.sha256(repr(_RULES).encode()).hexdigest()[:16]
"""A hash of the fields and rules of the roll-ups (stored totals). They are rebuilt when it changes."""

_FIGURES = struct.Struct(f"<{len(COUNTS)}I{len(SECONDS) + len(MAXIMA)}d")
MASK_BYTES = (_FIGURES.size + 7) // 8
_ZERO_OR_ONE = b"0" + b"1" * 255
_BIN = struct.Struct("<HI")
_KIND = struct.Struct("<II")

SlotKey = tuple[int, str, int, str]
"""The width, outcome, start and function of a row of the table `slots`."""


def bin_middle_s(bin_number: int) -> float:
    return float(_FIRST_BIN_S * _BIN_GROWTH ** (bin_number + 0.5))


class SlotTotals:
    """The sums and maxima of some calls of one function, their run times, and how many are of each kind."""

    __slots__ = ("kinds", "maxima", "run_times", "sums")

    def __init__(self) -> None:
        self.sums: list[float] = [0] * len(SUMS)
        self.maxima = [NO_MAXIMUM] * len(MAXIMA)
        self.run_times: dict[int, int] = {}
        self.kinds: dict[int, int] = {}

    @classmethod
    def count(cls, calls: Iterable[tuple[StoredCall, int]]) -> SlotTotals:
        """Return the totals of these calls. Each comes with the number of its kind."""
        totals = cls()
        sums: dict[str, float] = dict.fromkeys(SUMS, 0)
        values: list[tuple[float | None, ...]] = []
        for call, kind in calls:
            count = call_count(call)
            totals.kinds[kind] = totals.kinds.get(kind, 0) + count
            whole_wait_s = _add_call(sums, call, count)
            run_s = call.run_s
            values.append((call.peak_memory_mb, call.memory_limit_mb, call.time_limit_s, run_s, whole_wait_s))
            if run_s is not None:
                scale = math.log(run_s / _FIRST_BIN_S) * _BINS_PER_LOG if run_s > _FIRST_BIN_S else 0
                number = int(scale) if scale < _LAST_BIN else _LAST_BIN
                totals.run_times[number] = totals.run_times.get(number, 0) + count
        totals.sums = list(sums.values())
        totals.maxima = [
            max([NO_MAXIMUM if value is None else value for value in column])
            for column in zip(*values, strict=True)
        ]
        return totals

    def merge(self, other: SlotTotals) -> None:
        self.sums = list(map(operator.add, self.sums, other.sums))
        self.maxima = [a if a > b else b for a, b in zip(self.maxima, other.maxima, strict=True)]
        self.run_times = _add_counts(self.run_times, other.run_times)
        self.kinds = _add_counts(self.kinds, other.kinds)

    def pack(self) -> tuple[bytes, bytes, bytes]:
        """Return the `kinds`, `figures` and `run_times` columns of the table `slots`."""
        return (
            b"".join(map(_KIND.pack, self.kinds, self.kinds.values())),
            _without_zeros(_FIGURES.pack(*self.sums, *self.maxima)),
            b"".join(map(_BIN.pack, self.run_times, self.run_times.values())),
        )

    @classmethod
    def unpack(cls, kinds: bytes, figures: bytes, run_times: bytes) -> SlotTotals:
        """Decode the columns that `pack` returns. Raises struct.error if one has the wrong length."""
        totals, values = cls(), _FIGURES.unpack(_with_zeros(figures))
        totals.sums, totals.maxima = list(values[: len(SUMS)]), list(values[len(SUMS) :])
        totals.run_times, totals.kinds = dict(_BIN.iter_unpack(run_times)), dict(_KIND.iter_unpack(kinds))
        return totals


def _without_zeros(figures: bytes) -> bytes:
    """Return a mask with a bit for each byte, followed by the bytes that are not zero. That is about half."""
    mask = int(figures.translate(_ZERO_OR_ONE).ljust(8 * MASK_BYTES, b"0"), 2)
    return mask.to_bytes(MASK_BYTES, "big") + figures.translate(None, b"\0")


def _with_zeros(stored: bytes) -> bytes:
    mask, rest = int.from_bytes(stored[:MASK_BYTES], "big"), stored[MASK_BYTES:]
    if len(stored) != MASK_BYTES + mask.bit_count():
        raise struct.error("the figures do not match their mask")
    template = f"{mask:0{8 * MASK_BYTES}b}"[: _FIGURES.size].encode()
    return template.replace(b"0", b"\0").replace(b"1", b"%c") % tuple(rest)


def _add_counts(ours: dict[int, int], theirs: dict[int, int]) -> dict[int, int]:
    """Return the sum of two sets of counts. This may change `ours`."""
    if len(ours) < len(theirs):
        ours, theirs = theirs.copy(), ours
    for key, count in theirs.items():
        ours[key] = ours.get(key, 0) + count
    return ours


def _add_call(sums: dict[str, float], call: StoredCall, count: int) -> float | None:
    """Add a record that stands for `count` calls to `sums`. Return its whole wait, if it has one."""
    sums["calls"] += count
    if call.source in SOURCES:
        sums[call.source] += count
    if call.memory_shared:
        sums["overlapped"] += count
    if call.first_output_s is not None:
        sums["outputs"] += count
        sums["first_output_s"] += count * call.first_output_s
    if call.run_s is not None:
        held = "cpu_s" if call.device == "cpu" else "gpu_s"
        sums["ran"] += count
        sums["wait_s"] += count * (call.wait_s or 0)
        sums["run_s"] += count * call.run_s
        sums[held] += count * held_s(call)
        if call.outcome not in ("ok", "cancelled"):
            sums[f"wasted_{held}"] += count * held_s(call)
        if call.cold is not None:
            sums["in_worker"] += count
            sums["cold"] += count * call.cold
            sums["startup_s"] += count * (call.startup_s or 0)
        if call.requested_s is not None and call.fallback_reason is None:
            sums["reservations"] += count
            sums["requested_s"] += count * call.requested_s
    if call.queue_s is not None:
        sums["queued"] += count
        sums["queue_s"] += count * call.queue_s
    elif call.wait_s is None:
        return None
    whole_wait_s = (call.queue_s or 0) + (call.wait_s or 0)
    sums["waited"] += count
    sums["whole_wait_s"] += count * whole_wait_s
    return whole_wait_s


def slot_totals(calls: Iterable[tuple[StoredCall, int]], narrowest_since: float) -> dict[SlotKey, SlotTotals]:
    """Return the rows of `slots` for these calls. Calls before `narrowest_since` get no narrowest slot."""
    # Each call is counted once, in its narrowest slot. Each slot is then added to the next wider one.
    groups: dict[SlotKey, list[tuple[StoredCall, int]]] = collections.defaultdict(list)
    for pair in calls:
        call = pair[0]
        width = WIDTHS[0] if call.started_at >= narrowest_since else WIDTHS[1]
        groups[width, call.outcome, int(call.started_at // width) * width, call.function].append(pair)
    totals = collections.defaultdict(
        SlotTotals, {key: SlotTotals.count(each) for key, each in groups.items()}
    )
    for narrow, wide in itertools.pairwise(WIDTHS):
        for (_, outcome, at, function), slot in [item for item in totals.items() if item[0][0] == narrow]:
            for row in _with_combined(outcome) if wide == COMBINED_FROM_WIDTH else (outcome,):
                totals[wide, row, at // wide * wide, function].merge(slot)
    return totals


def _with_combined(outcome: str) -> tuple[str, ...]:
    if outcome == "ok":
        return (outcome,)
    return (outcome, ANY_FAILURE) if outcome in NOT_FAULTS else (outcome, ANY_FAILURE, ANY_FAULT)
