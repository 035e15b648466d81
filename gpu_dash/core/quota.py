"""A model of a visitor's daily GPU quota, as ZeroGPU appears to count it. It reads no clock."""

from __future__ import annotations

import math
from collections.abc import Sequence

from .clock import DAY_S

TIERS = {"anonymous": 120, "free": 300, "pro": 2400}
"""The daily quota of each tier of visitor (anonymous, free or PRO), in GPU seconds."""
PLATFORM_DURATION_S = 60
"""The default `duration` of `spaces.GPU`."""
COLD_START_S = 10
"""The time allowed for starting a ZeroGPU worker, when no cold start has been measured."""


class Quota:
    """One visitor's quota.

    A call may request at most the seconds that are left. It is charged for the time that it held the GPU.
    """

    def __init__(self, daily_s: float) -> None:
        self._daily_s = daily_s
        self._used_s = 0.0
        self._renews_at = 0.0

    def left_s(self, now: float) -> float:
        return max(0.0, self._daily_s - self._used_s) if now < self._renews_at else self._daily_s

    def allows(self, seconds: float, now: float) -> bool:
        return seconds <= self.left_s(now)

    def renews_in_s(self, now: float) -> float:
        return self._renews_at - now if now < self._renews_at else DAY_S

    def charge(self, seconds: float, now: float) -> None:
        if now >= self._renews_at:  # The 24 hours start with the first use.
            self._used_s, self._renews_at = 0.0, now + DAY_S
        self._used_s += seconds


def price(size: str | None) -> int:
    """Return the seconds of quota that one second on a GPU of this size costs."""
    return 2 if size == "xlarge" else 1


def duration_for(need_s: float, scale: float) -> int:
    """Return the smallest `duration` that reserves `need_s`, after `spaces` has scaled and rounded it."""
    duration = max(1, math.floor(need_s / scale))
    while round(duration * scale) < need_s:
        duration += 1
    return duration


def runs_a_day(daily_s: float, requested_s: float, held_s: Sequence[float]) -> float:
    """Return how many calls a visitor can expect to make in one day, before ZeroGPU refuses a call.

    `requested_s` is what each call requests, and `held_s` has samples of how long calls held the GPU. Both
    are in seconds of quota, that is, already multiplied by `price`.
    """
    if requested_s > daily_s:
        return 0
    total = max(sum(held_s), 1e-3 * len(held_s))
    # Calls succeed until less than `requested_s` is left. On average, the last call uses `overshoot_s`
    # seconds beyond that point.
    overshoot_s = sum(held * held for held in held_s) / (2 * total)
    return max(1, (daily_s - requested_s + overshoot_s) * len(held_s) / total)
