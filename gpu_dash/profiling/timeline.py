"""Adds a call's phases and memory readings to its profile. However long the call, they stay small."""

from __future__ import annotations

from ..core.profile import Phase, Profile
from ..core.text import clip

MAX_PHASES = 40
_MAX_NAME = 60
_MAX_SPANS = 20
_MAX_POINTS = 160


def add_phase_time(profile: Profile, name: str, since_s: float, until_s: float, is_sampled: bool) -> None:
    """Count a span of the run toward a phase. The app's own phase replaces a sampled one of the same name."""
    phase = profile.phases.get(name)
    if phase is None and len(profile.phases) >= MAX_PHASES:
        return
    if phase is None or (phase.is_sampled and not is_sampled):
        phase = Phase(0, [], is_sampled)
    elif is_sampled and not phase.is_sampled:
        return
    spans, span = phase.spans, (round(since_s, 4), round(until_s, 4))
    if spans and span[0] <= spans[-1][1]:
        spans[-1] = spans[-1][0], span[1]
    else:
        spans.append(span)
    if len(spans) > _MAX_SPANS:
        closest = min(range(_MAX_SPANS), key=lambda index: spans[index + 1][0] - spans[index][1])
        spans[closest : closest + 2] = [(spans[closest][0], spans[closest + 1][1])]
    profile.phases[name] = Phase(phase.seconds + until_s - since_s, spans, is_sampled)


class NamedPhases:
    """Times the phases that the app names with `gpu_context.phase`. Blocks of one name count only once."""

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._open: dict[str, tuple[int, float]] = {}
        """For each phase: how many blocks are in it, and until when it has been counted."""

    def change(self, name: str, change: int, at_s: float) -> None:
        """Count a phase up to `at_s`, and then change the number of blocks that are in it."""
        name = clip(name[:_MAX_NAME])
        blocks, counted_s = self._open.pop(name, (0, at_s))
        add_phase_time(self._profile, name, counted_s, max(counted_s, at_s), is_sampled=False)
        if blocks + change > 0:
            self._open[name] = blocks + change, max(counted_s, at_s)

    def count_until(self, at_s: float) -> None:
        """Count the open phases so far, so that the profile has them if the worker is killed."""
        for name in list(self._open):
            self.change(name, 0, at_s)


class MemoryCurve:
    """Keeps the highest reading in each step of time. The steps grow with the call."""

    def __init__(self, profile: Profile) -> None:
        self._points = profile.curve
        self._step_s = self._peak_mb = self._last_mb = 0.0

    def add(self, at_s: float, used_mb: float, peak_mb: float) -> None:
        # Memory may have been freed only just now, as it is when the function returns or raises.
        used_mb, self._last_mb = max(used_mb, self._last_mb), used_mb
        if peak_mb > self._peak_mb:  # The allocator has seen this peak, even if no reading has.
            used_mb = self._peak_mb = peak_mb
        points, point = self._points, (round(at_s, 3), round(used_mb, 1))
        is_in_last_step = len(points) > 1 and at_s - points[-2][0] <= self._step_s
        if is_in_last_step or (points and points[-1][0] == point[0]):
            points[-1] = point[0], max(point[1], points[-1][1])
        elif len(points) > 1 and points[-2][1] == points[-1][1] == point[1]:
            points[-1] = point
        else:
            points.append(point)
        if len(points) > _MAX_POINTS:
            pairs = zip(points[1::2], points[2::2], strict=True)
            points[1:] = [(later[0], max(earlier[1], later[1])) for earlier, later in pairs]
            self._step_s = 2 * at_s / _MAX_POINTS
