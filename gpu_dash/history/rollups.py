"""Running totals for each function and slot of time, so that a chart never has to read the calls."""

from __future__ import annotations

import collections
import math
import re
import struct
from collections.abc import Iterable, Sequence
from typing import Any, get_args

from ..core.records import OUTCOMES, Source
from .rows import KEPT_S, StoredCall, slots

SUMS = (
    *OUTCOMES,
    *get_args(Source),
    *("ran", "wait_s", "startup_s", "run_s"),
    *("in_worker", "cold"),
    *("outputs", "first_output_s"),
    *("gpu_s", "wasted_gpu_s", "cpu_s", "wasted_cpu_s"),
    *("reservations", "requested_s"),
)
HIGHS = ("peak_memory_mb", "memory_limit_mb", "time_limit_s")
UNKNOWN = -1.0
"""Stands for a high that no call had."""

GROWTH = 1.03
"""Each bin of run times is this much wider than the last, so its middle is within 1.5 % of any time in it."""
_LEAST_S = 1e-6
_LAST_BIN = 1023
_PER_LOG = 1 / math.log(GROWTH)

_FIGURES = struct.Struct(f"<{len(SUMS) + len(HIGHS)}d")
_BIN = struct.Struct("<HI")
_FRAME = re.compile(r'^  File "(.*)", line (\d+), in (.*)$', re.MULTILINE)
_LIBRARY = re.compile(r"-packages[/\\]|[/\\]lib[/\\]python3|^<frozen")


def middle_of(bin_number: int) -> float:
    return float(_LEAST_S * GROWTH ** (bin_number + 0.5))


class Tally:
    def __init__(self) -> None:
        self.sums = dict.fromkeys(SUMS, 0.0)
        self.highs = [UNKNOWN] * len(HIGHS)
        self.run_times: dict[int, int] = collections.defaultdict(int)

    def count(self, calls: Sequence[StoredCall]) -> None:
        """It works column by column, as it competes with the app for the interpreter."""
        sums, column = self.sums, StoredCall._make(zip(*calls, strict=True))._asdict()
        for name, count in collections.Counter(column["outcome"] + column["source"]).items():
            sums[name] += count
        for index, name in enumerate(HIGHS):
            self.highs[index] = max([self.highs[index], *(v for v in column[name] if v is not None)])
        outputs = [seconds for seconds in column["first_output_s"] if seconds is not None]
        sums["outputs"] += len(outputs)
        sums["first_output_s"] += sum(outputs)
        self._count_runs([call for call in calls if call.run_s is not None])

    def _count_runs(self, ran: list[StoredCall]) -> None:
        sums = self.sums
        sums["ran"] += len(ran)
        for call in ran:
            run_s, startup_s = call.run_s or 0, call.startup_s or 0
            held = "cpu_s" if call.device == "cpu" else "gpu_s"
            sums["wait_s"] += call.wait_s or 0
            sums["run_s"] += run_s
            sums[held] += run_s + startup_s
            if call.outcome not in ("ok", "cancelled"):
                sums[f"wasted_{held}"] += run_s + startup_s
            if call.cold is not None:
                sums["in_worker"] += 1
                sums["cold"] += call.cold
                sums["startup_s"] += startup_s
            if call.requested_s is not None and call.fallback_reason is None:
                sums["reservations"] += 1
                sums["requested_s"] += call.requested_s
            number = int(math.log(run_s / _LEAST_S) * _PER_LOG) if run_s > _LEAST_S else 0
            self.run_times[number if number < _LAST_BIN else _LAST_BIN] += 1

    def merge(self, other: Tally) -> None:
        for name, value in other.sums.items():
            self.sums[name] += value
        self.highs = list(map(max, self.highs, other.highs))
        for number, count in other.run_times.items():
            self.run_times[number] += count

    def pack(self) -> tuple[bytes, bytes]:
        bins = b"".join(_BIN.pack(*pair) for pair in self.run_times.items())
        return _FIGURES.pack(*self.sums.values(), *self.highs), bins

    @classmethod
    def unpack(cls, figures: bytes, run_times: bytes) -> Tally:
        tally, values = cls(), _FIGURES.unpack(figures)
        tally.sums, tally.highs = dict(zip(SUMS, values, strict=False)), list(values[len(SUMS) :])
        tally.run_times.update(_BIN.iter_unpack(run_times))
        return tally


def tallies(calls: Iterable[StoredCall], now: float) -> dict[tuple[int, int, str], Tally]:
    """By width, slot and function."""
    (narrow, narrow_kept_s), *_ = KEPT_S.items()
    groups: dict[tuple[float, str], list[StoredCall]] = collections.defaultdict(list)
    for call in calls:
        at = call.started_at
        width = narrow if at >= now - narrow_kept_s else slots(at, now)[0][0]
        groups[at - at % width, call.function].append(call)
    totals: dict[tuple[int, int, str], Tally] = collections.defaultdict(Tally)
    for (_, function), group in groups.items():
        tally = Tally()
        tally.count(group)
        for width, at in slots(group[0].started_at, now):
            totals[width, at, function].merge(tally)
    return totals


def failures(calls: Iterable[StoredCall], now: float) -> list[tuple[Any, ...]]:
    """Return the rows of the `failures` table for these calls."""
    groups: dict[tuple[Any, ...], tuple[int, float, str]] = {}
    for call in sorted((call for call in calls if call.outcome != "ok"), key=lambda call: call.started_at):
        cause = call.function, call.outcome, call.error_type or "", place_of(call)
        for slot in slots(call.started_at, now):
            groups[slot + cause] = groups.get(slot + cause, (0,))[0] + 1, call.started_at, call.id
    return [key + last for key, last in groups.items()]


def place_of(call: StoredCall) -> str:
    """The app's own innermost line. A call that was stopped could have been anywhere, so it has none."""
    frames = _FRAME.findall(call.traceback or "") if call.outcome in ("error", "rejected") else []
    if not frames:
        return ""
    path, line, function = ([frame for frame in frames if not _LIBRARY.search(frame[0])] or frames)[-1]
    return f"{path.replace(chr(92), '/').rpartition('/')[2]}:{line} in {function}"
