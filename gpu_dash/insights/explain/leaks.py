"""Names the line that leaks VRAM."""

from __future__ import annotations

from ...core.profile import Profile
from ...profiling.vram import LEAK_CALLS


def describe_leak(profile: Profile | None) -> str | None:
    """Name the line that allocated the most of what earlier calls have left, if the profile shows a leak."""
    holders = profile.vram.holders if profile and profile.vram else []
    if not (leaks := [holder for holder in holders if holder.earlier_calls >= LEAK_CALLS]):
        return None
    frame, _, left_mb, calls = max(leaks, key=lambda holder: holder.earlier_mb)
    return f"{frame.place} allocated {left_mb:,.0f} MB that {calls:,} calls have left: {frame.source}"
