"""Divides a call's time among the stacks that its samples found, and says when the next sample is needed."""

from __future__ import annotations

from collections.abc import Sequence

from ..core.profile import Frame, Profile, Stack
from . import timeline
from .sampler import LONGEST_PAUSE_S, SHORTEST_PAUSE_S

_SETTLED_S = 0.06
"""A call that stays on one line for this long is not just meeting the sampler there by chance."""
_ENOUGH_SAMPLES = 200


class StackTimes:
    """Times are seconds since the run began."""

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._shares: list[tuple[int, float]] = []
        """The index of each stack of the latest sample, and its share of the time since the sample before."""
        self._place: object = None
        """The lines and phases of the latest sample, which the call has been in since `_moved_s`."""
        self._moved_s = 0.0

    def add_sample(self, found: Sequence[tuple[int, Frame | None]], at_s: float, pause_s: float) -> None:
        """Count a sample that came after a pause. `found` has each working thread's stack index and line."""
        profile, lines = self._profile, [line for _, line in found]
        if (place := (lines, [profile.stacks[index].phase for index, _ in found])) != self._place:
            # The call moved at some time in the pause. Any time beyond the pause was spent waiting for the
            # GIL, which the new line held.
            self._count_until(min(at_s, profile.sampled_s + pause_s / 2))
            self._place, self._moved_s = place, at_s
        profile.samples += 1
        # Threads on the same line divide the time, so that no line gets more than the call took.
        self._shares = [(index, 1 / lines.count(line)) for index, line in found]
        self._count_until(at_s)

    def end(self, at_s: float) -> None:
        """Count the time after the last sample. Much more than a pause was spent where no sample saw it."""
        self._count_until(min(at_s, self._profile.sampled_s + 2 * LONGEST_PAUSE_S))

    def next_pause_s(self, at_s: float) -> float:
        """Return how long the next sample can wait. One line for long, or a long call, needs few samples."""
        wanted_s = max((at_s - self._moved_s - _SETTLED_S) / 2, at_s / _ENOUGH_SAMPLES)
        return min(LONGEST_PAUSE_S, max(SHORTEST_PAUSE_S, wanted_s))

    def _count_until(self, until_s: float) -> None:
        """Give the time that no stack has had yet to the stacks of the latest sample, and to their phases."""
        profile = self._profile
        if self._shares and (seconds := until_s - profile.sampled_s) > 0:
            phases = set()
            for index, share in self._shares:
                frames, phase, earlier_s = profile.stacks[index]
                profile.stacks[index] = Stack(frames, phase, round(earlier_s + share * seconds, 5))
                phases.add(phase)
            for name in filter(None, phases):
                timeline.add_phase_time(profile, name, profile.sampled_s, until_s, is_sampled=True)
            profile.sampled_s = until_s
