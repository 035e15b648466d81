"""The alerts that come from the app's health. They use no disk, so they are sent even if one hangs."""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence

from ...core.records import TURNED_AWAY
from ...devices.base import Reading
from ...history.rows import DAY_S
from .. import health
from ..ended_calls import EndedCall
from ..function_health import RECOVERED_AFTER, are_many, ended_since
from .outbox import Outbox

QUIET_S = 3600
"""`degraded` and `turned_away` are sent again only after their cause has been gone for this long."""
_REMIND_AFTER_S = DAY_S
"""If the app starts failing this long after a `failing` alert, that is sent again, recovered or not."""


class HealthAlerts:
    """Create it once the outbox is loaded. From then on it follows this process, and no other replica."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        failing, recovered = outbox.last_sent("failing"), outbox.last_sent("recovered")
        self._failing = failing if failing and not (recovered and recovered.at >= failing.at) else None
        """The `failing` alert that no `recovered` has followed yet."""
        self._was_failing = False

    def check(self, state: health.State, chosen: Collection[str]) -> None:
        verdict = state.verdict()
        if verdict.word == "failing":
            self._report_failing(state, verdict)
        elif self._failing is not None and _has_recovered(state, self._failed_functions, self._failing.at):
            if self._outbox.send("recovered", self._outbox.alert("recovered", verdict.word, verdict.reason)):
                self._failing = None
        elif verdict.word == "degraded" and "degraded" in chosen and not self._is_known_to_fail(state.now):
            alert = self._outbox.alert("degraded", verdict.word, verdict.reason)
            self._outbox.send_once("degraded", alert, QUIET_S)
        self._was_failing = verdict.word == "failing" and self._failing is not None
        if "turned_away" in chosen and (reason := _turned_away(state)):
            alert = self._outbox.alert("turned_away", verdict.word, reason, page="failures")
            self._outbox.send_once("turned_away", alert, QUIET_S)

    @property
    def _failed_functions(self) -> list[str]:
        return [] if self._failing is None else list(self._failing.fields().get("functions", ()))

    def _is_known_to_fail(self, now: float) -> bool:
        return self._failing is not None and now < self._failing.at + _REMIND_AFTER_S

    def _report_failing(self, state: health.State, verdict: health.Verdict) -> None:
        known = self._failed_functions
        is_another_function = bool(verdict.functions) and set(known).isdisjoint(verdict.functions)
        if self._was_failing or (self._is_known_to_fail(state.now) and not is_another_function):
            return
        faults = (call for call in _calls_of(state, verdict.functions) if call.outcome != "ok")
        call = next(faults, None) if verdict.functions else None
        alert = self._outbox.alert("failing", verdict.word, verdict.reason, call=call and call.id)
        functions = sorted({*known, *verdict.functions})
        self._failing = self._outbox.send("failing", alert, functions=functions) or self._failing


def _calls_of(state: health.State, functions: Collection[str]) -> list[EndedCall]:
    """Return the counted calls of these functions, newest first."""
    own = (call for each in state.ended.functions if each.name in functions for call in each.counted)
    return sorted(own, key=lambda call: -call.number)


def _has_recovered(state: health.State, functions: Sequence[str], failed_at: float) -> bool:
    """Return whether the app is healthy, and what had failed has been seen to work again.

    A restart or a quiet quarter of an hour also ends the verdict "failing", but shows nothing.
    """
    without_ram = state._replace(ram=Reading("cpu", ""))  # Some apps always fill their RAM.
    if (verdict := without_ram.verdict()).word != "healthy":
        return False
    if not (functions := [name for name in functions if name in state.watched]):
        return (verdict.last_success_at or 0) >= failed_at
    calls = _calls_of(state, functions)
    last_of_each = {call.function: call for call in reversed(calls)}
    shown = [*calls[:RECOVERED_AFTER], *last_of_each.values()]
    has_enough = len(calls) >= RECOVERED_AFTER and len(last_of_each) == len(functions)
    return has_enough and all(call.outcome == "ok" for call in shown)


def _turned_away(state: health.State) -> str | None:
    """Return the reason for a `turned_away` alert, if many recent calls found no room or had no quota."""
    ended, since = state.ended, state.now - health.RECENT_S
    counts = collections.Counter[str]()
    for calls in (ended.counted, *ended.not_counted.values()):
        for call in ended_since(calls, since):
            counts[call.outcome] += call.calls
    refused = {outcome: counts[outcome] for outcome in TURNED_AWAY if counts[outcome]}
    if not are_many(count := sum(refused.values()), counts.total()):
        return None
    causes = ", ".join(f"{calls:,} {outcome.replace('_', ' ')}" for outcome, calls in refused.items())
    return f"{count:,} of the last {counts.total():,} requests were turned away: {causes}."
