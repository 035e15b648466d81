"""The alerts that come from the app's health. They use no disk, so they are sent even if one hangs."""

from __future__ import annotations

import collections
from collections.abc import Collection

from ...core.clock import DAY_S
from ...core.records import TURNED_AWAY
from .. import health
from ..ended_calls import EndedCall
from ..function_health import FAILING_STREAK, are_many, ended_since, failure_streak
from . import recovery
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
        self._covered: set[str] = set()
        """The functions that have been failing since before the last alert. An outage needs only one."""

    def check(self, state: health.State, chosen: Collection[str]) -> None:
        verdict, has_recovered = state.verdict(), self._note_repairs(state)
        if verdict.word == "failing":
            self._report_failing(state, verdict)
        elif has_recovered:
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
    def _broken(self) -> set[str]:
        """The functions that must work again before the open alert ends."""
        return set() if self._failing is None else set(self._failing.fields().get("functions", ()))

    def _store_broken(self, broken: set[str]) -> None:
        if self._failing is not None and broken != self._broken:
            self._failing = self._outbox.amend(self._failing, functions=sorted(broken))

    def _note_repairs(self, state: health.State) -> bool:
        """Take the functions that work again out of the open alert. Return whether the app has recovered."""
        if self._failing is None:
            return False
        evidence = recovery.evidence(state, self._failing.at)
        self._covered &= _failing_repeatedly(state)
        # A function that is not declared now may be declared later.
        self._store_broken(self._broken - ({*state.watched} - {*evidence.unproven}))
        return evidence.shows_recovery_of(self._broken)

    def _is_known_to_fail(self, now: float) -> bool:
        return self._failing is not None and now < self._failing.at + _REMIND_AFTER_S

    def _report_failing(self, state: health.State, verdict: health.Verdict) -> None:
        broken = self._broken | {*verdict.functions}
        untold = sorted(broken - self._broken - self._covered)
        is_open = self._was_failing or self._is_known_to_fail(state.now)
        if is_open and not untold:
            self._store_broken(broken)
            return
        reason = f"Now failing: {', '.join(untold[:5])}. {verdict.reason}" if is_open else verdict.reason
        call = _last_failure(state, untold or verdict.functions)
        alert = self._outbox.alert("failing", verdict.word, reason, call=call and call.id)
        if sent := self._outbox.send("failing", alert, functions=sorted(broken)):
            self._failing, self._covered = sent, _failing_repeatedly(state)


def _failing_repeatedly(state: health.State) -> set[str]:
    return {each.name for each in state.ended.functions if len(failure_streak(each.counted)) > 1}


def _last_failure(state: health.State, functions: Collection[str]) -> EndedCall | None:
    """Return the newest failure of these functions, or else of a streak in the whole app."""
    own = [call for each in state.ended.functions if each.name in functions for call in each.counted]
    if not functions and len(streak := failure_streak(state.ended.counted)) >= FAILING_STREAK:
        own = streak
    return max((call for call in own if call.outcome != "ok"), key=lambda call: call.number, default=None)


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
