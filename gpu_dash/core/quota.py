"""A visitor's daily GPU seconds, as ZeroGPU appears to count them. The clock is passed in."""

from __future__ import annotations

import math
from collections.abc import Sequence

TIERS = {"anonymous": 120, "free": 300, "pro": 2400}
DAY_S = 86_400
PLATFORM_DURATION_S = 60
"""What `spaces.GPU` takes when it is given no duration."""
COLD_START_S = 10
"""The time allowed for starting a ZeroGPU worker, when no cold start has been measured."""


class Quota:
    """A call must ask for no more than is left, and is charged the time that it held its GPU."""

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
        if now >= self._renews_at:  # A day runs from its first use.
            self._used_s, self._renews_at = 0.0, now + DAY_S
        self._used_s += seconds


def price(size: str | None) -> int:
    """Seconds of quota for each second of a GPU."""
    return 2 if size == "xlarge" else 1


def duration_for(need_s: float, scale: float) -> int:
    """The least `duration` that reserves this long, once the client has scaled and rounded it."""
    duration = max(1, math.floor(need_s / scale))
    while round(duration * scale) < need_s:
        duration += 1
    return duration


def runs_a_day(daily_s: float, requested_s: float, held_s: Sequence[float]) -> float:
    """How many calls a visitor can expect before the first refusal. Both times are as they are priced."""
    if requested_s > daily_s:
        return 0
    total = max(sum(held_s), 1e-3 * len(held_s))
    # Calls go on until more than the spare seconds are spent. The last one overshoots them by this much.
    overshoot_s = sum(held * held for held in held_s) / (2 * total)
    return max(1, (daily_s - requested_s + overshoot_s) * len(held_s) / total)
