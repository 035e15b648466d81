"""A visitor's daily GPU seconds, as ZeroGPU appears to count them. The clock is passed in."""

from __future__ import annotations

TIERS = {"anonymous": 120, "free": 300, "pro": 2400}
DAY_S = 86_400


class Quota:
    """A call must ask for no more than is left, and is charged the time that it held its GPU."""

    def __init__(self, daily_s: float) -> None:
        self._daily_s = daily_s
        self._used_s = 0.0
        self._renews_at = 0.0

    def left_s(self, now: float) -> float:
        return max(0.0, self._daily_s - self._used_s) if now < self._renews_at else self._daily_s

    def renews_in_s(self, now: float) -> float:
        return self._renews_at - now if now < self._renews_at else DAY_S

    def charge(self, seconds: float, now: float) -> None:
        if now >= self._renews_at:  # A day runs from its first use.
            self._used_s, self._renews_at = 0.0, now + DAY_S
        self._used_s += seconds
