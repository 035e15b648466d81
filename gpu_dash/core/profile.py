"""Defines `Profile`: where one call's time and memory went. `profiling/` fills it in."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import NamedTuple

from .source_files import without_folder

_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Frame(NamedTuple):
    """A line of the app's own code, or a function of a library."""

    file: str
    """The path of the app's file, or the name of the library's module."""
    line: int
    """The line's number. It is 0 for a library's function, whose lines are not told apart."""
    name: str
    source: str = ""

    @property
    def place(self) -> str:
        """The file's name, without its folder, and the line's number, as in "app.py:41"."""
        return f"{without_folder(self.file)}:{self.line}"


class Stack(NamedTuple):
    """One stack that the call was seen in, and the time that it spent there."""

    frames: tuple[int, ...]
    """Indexes into `Profile.frames`, outermost first."""
    phase: str | None
    seconds: float


class Phase(NamedTuple):
    seconds: float
    spans: list[tuple[float, float]]
    """When the phase began and ended, in seconds since the run began. Many spans are joined into fewer."""
    is_sampled: bool
    """False for a phase that the app timed itself, with `gpu_context.phase`."""


class Holder(NamedTuple):
    """The VRAM that one line allocated and that is still in use."""

    frame: Frame
    mb: float
    earlier_mb: float
    """The part of `mb` that calls which have ended left behind."""
    earlier_calls: int


class Vram(NamedTuple):
    """The holders of VRAM at one moment of the call, the largest first."""

    at_s: float
    is_at_failure: bool
    used_mb: float
    """The call's own memory at that moment."""
    holders: list[Holder]
    requested_mb: float | None = None
    """The size of the allocation that failed, if one did."""
    gaps_mb: float | None = None
    """The free memory between tensors at a failure. An allocation can use only one gap."""


@dataclass
class Profile:
    frames: list[Frame] = field(default_factory=list)
    stacks: list[Stack] = field(default_factory=list)
    samples: int = 0
    sampled_s: float = 0
    """How much of the run the samples cover. It is less than the run if the worker hung or was killed."""
    last_line: Frame | None = None
    """The line that the call was on at its latest sample."""
    phases: dict[str, Phase] = field(default_factory=dict)
    curve: list[tuple[float, float]] = field(default_factory=list)
    """The call's memory over its run: seconds, and the most MB since the point before."""
    vram: Vram | None = None
    stopped_s: float | None = None
    """When the call failed or was cancelled, if it was. No time is counted after that."""

    def to_json(self) -> bytes:
        """Serialize the profile. This holds the GIL throughout, so the sampler may still be adding to it."""
        return _to_json(vars(self)).encode()

    @classmethod
    def from_json(cls, data: bytes) -> Profile | None:
        """Return the profile, or `None` if it is damaged. Keys that a later version added are ignored."""
        try:
            found = json.loads(data)
            frames = [*map(_frame, found["frames"])]
            checked_index = [*range(len(frames))].__getitem__
            return cls(
                frames,
                [
                    Stack(tuple(map(checked_index, indexes)), phase and str(phase), float(seconds))
                    for indexes, phase, seconds, *_ in found["stacks"]
                ],
                int(found["samples"]),
                float(found["sampled_s"]),
                found["last_line"] and _frame(found["last_line"]),
                {
                    name: Phase(float(seconds), _pairs(spans), bool(is_sampled))
                    for name, (seconds, spans, is_sampled, *_) in found["phases"].items()
                },
                _pairs(found["curve"]),
                found["vram"] and _vram(*found["vram"][: len(Vram._fields)]),
                None if found.get("stopped_s") is None else float(found["stopped_s"]),
            )
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
            return None


SharedProfile = Profile | bytes
"""A profile as the caller's side gets it: the object itself from a thread, or its JSON from a worker."""


def _frame(values: list[str]) -> Frame:
    file, line, name, source, *_ = values
    return Frame(str(file), int(line), str(name), str(source))


def _pairs(values: list[list[float]]) -> list[tuple[float, float]]:
    return [(float(first), float(second)) for first, second in values]


def _vram(
    at_s: float,
    is_at_failure: bool,
    used_mb: float,
    holders: list[tuple[list[str], float, float, int]],
    requested_mb: float | None,
    gaps_mb: float | None,
) -> Vram:
    return Vram(
        float(at_s),
        bool(is_at_failure),
        float(used_mb),
        [Holder(_frame(frame), float(mb), float(left), int(calls)) for frame, mb, left, calls, *_ in holders],
        requested_mb and float(requested_mb),
        gaps_mb and float(gaps_mb),
    )
