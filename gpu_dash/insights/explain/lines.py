"""Sums profiles by line, by phase and as a flame graph. Several profiles give a mean per call."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...core.profile import Frame, Profile


class Line(NamedTuple):
    """The time during which this was the innermost line of the app's own code."""

    frame: Frame
    seconds: float
    library_call: str | None
    """The library function that the line spent the most time in."""


@dataclass
class Flame:
    """One box of a flame graph, and the boxes beneath it."""

    frame: Frame | None
    seconds: float = 0
    children: dict[Frame, Flame] = field(default_factory=dict)


def _stacks(profiles: Sequence[Profile]) -> Iterator[tuple[list[Frame], str | None, float]]:
    """Yield each distinct stack once, with its phase and its mean seconds. Calls share most stacks."""
    numbers: dict[Frame, int] = {}
    totals: dict[tuple[tuple[int, ...], str | None], float] = collections.defaultdict(float)
    for profile in profiles:
        number_of = [numbers.setdefault(frame, len(numbers)) for frame in profile.frames].__getitem__
        for indexes, phase, seconds in profile.stacks:
            if seconds > 0:
                totals[tuple(map(number_of, indexes)), phase] += seconds
    frames = list(numbers)
    for (stack, phase), seconds in totals.items():
        yield [frames[number] for number in stack], phase, seconds / len(profiles)


def time_by_line(profiles: Sequence[Profile], phase: str | None = None) -> list[Line]:
    """Return the app's lines, the slowest first. With `phase`, only the time in that phase counts."""
    totals: dict[Frame, float] = collections.defaultdict(float)
    beneath: dict[Frame, dict[Frame, float]] = collections.defaultdict(lambda: collections.defaultdict(float))
    for frames, own_phase, seconds in _stacks(profiles):
        lines = [index for index, frame in enumerate(frames) if frame.line]
        if lines and phase in (None, own_phase):
            line, *calls = frames[lines[-1] :]
            totals[line] += seconds
            if calls:
                beneath[line][calls[0]] += seconds
    return [
        Line(line, seconds, _main_call(beneath[line], seconds))
        for line, seconds in sorted(totals.items(), key=lambda item: -item[1])
    ]


def _main_call(calls: dict[Frame, float], line_s: float) -> str | None:
    """Name the slowest of a line's library calls, unless the line spent its time elsewhere, as in C code."""
    slowest = max(calls, key=calls.__getitem__, default=None)
    if slowest is None or sum(calls.values()) < line_s / 2:
        return None
    return f"{slowest.file.partition('.')[0]}: {slowest.name}"


def time_by_phase(profiles: Sequence[Profile]) -> dict[str, float]:
    """Return the seconds of each phase, in the order in which the phases usually begin."""
    totals: dict[str, float] = collections.defaultdict(float)
    starts: dict[str, list[float]] = collections.defaultdict(list)
    for profile in profiles:
        for name, phase in profile.phases.items():
            totals[name] += phase.seconds / len(profiles)
            starts[name].append(phase.spans[0][0] if phase.spans else 0)
    return {name: totals[name] for name in sorted(totals, key=lambda name: statistics.fmean(starts[name]))}


def flame_graph(profiles: Sequence[Profile]) -> Flame:
    """Return the root of the flame graph. It has no frame of its own."""
    root = Flame(None)
    for frames, _, seconds in _stacks(profiles):
        box = root
        box.seconds += seconds
        for frame in frames:
            box = box.children.get(frame) or box.children.setdefault(frame, Flame(frame))
            box.seconds += seconds
    return root
