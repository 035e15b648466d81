"""Decides whether an app that was failing has been seen to work again.

A restart or a quiet quarter of an hour also ends the verdict "failing", but shows nothing.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ...devices.base import Reading
from .. import health
from ..ended_calls import EndedCall
from ..function_health import RECOVERED_AFTER


class Evidence(NamedTuple):
    failing: list[str]
    """The functions that make the app fail now."""
    unproven: list[str]
    """The functions whose last calls do not show that they work. That includes those with no calls."""
    is_working: bool
    """Whether the app has no problem, and its last calls succeeded."""

    def shows_recovery_of(self, functions: Collection[str]) -> bool:
        return self.is_working and set(functions).isdisjoint(self.unproven)


def evidence(state: health.State, since: float = 0) -> Evidence:
    """Return what the calls show. Successes from before the Unix time `since` do not count."""
    verdict = state._replace(ram=Reading("cpu", "")).verdict()  # Some apps always fill their RAM.
    proven = {each.name for each in state.ended.functions if _have_succeeded(each.counted, since)}
    return Evidence(
        sorted(set(verdict.functions)),
        sorted({*state.watched} - proven | {*verdict.functions}),
        verdict.word in ("healthy", "idle") and _have_succeeded(state.ended.counted, since),
    )


def _have_succeeded(calls: Sequence[EndedCall], since: float) -> bool:
    last = calls[:RECOVERED_AFTER]
    return sum(call.outcome == "ok" and call.at >= since for call in last) == RECOVERED_AFTER
