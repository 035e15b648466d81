"""Gathers what the advice is based on: a function's latest calls, and how it is declared now."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...config.settings import Settings
from ...core import quota
from ...core.call_state import CallSpec, ReservationPlan
from ...core.clock import DAY_S
from ...core.profile import Profile
from ...core.records import PRIORITIES
from ...durations.bounds import MIN_CALLS
from ...durations.learner import WINDOW
from ...history import Store, StoredCall
from ...history.details import table
from ...history.rows import held_s
from ..explain.functions import Calls, profiled_calls
from .items import Change

_RECENT_CALLS = 100
_PROFILED_CALLS = 30
_RAN_OUT = f"SELECT 1 FROM slots WHERE width = {DAY_S} AND function = :function AND outcome = 'out_of_memory'"


class Declared(NamedTuple):
    """How the running app declares a function."""

    spec: CallSpec
    plan: ReservationPlan


class App(NamedTuple):
    settings: Settings
    is_durable: bool
    functions: dict[str, Declared | None] | None = None
    """The running app's functions. If `None`, no app is running, and the stored calls are used instead."""
    queue_size: int | None = None
    """The size of Gradio's queue in the running app, if that is on ZeroGPU."""


class Usage(NamedTuple):
    """How one function is declared, and its latest calls with the current code and GPU, newest first."""

    name: str
    runs: list[StoredCall]
    """The calls that got a device."""
    recent: list[StoredCall]
    """All the latest calls, including refused ones, but not those that Gradio's queue turned away."""
    plan: ReservationPlan
    time_limit_s: float | None
    memory_mb: float | None
    has_run_out_of_memory: bool
    """Whether any stored call ran out of memory, with any code or GPU size.

    It is also True while the roll-ups are being rebuilt, because the answer is not known then.
    """
    ceiling: tuple[str, float] | None
    """The name and the value of the setting that limits the function's `memory_mb`."""
    profiled: Calls
    """The latest of `runs` that succeeded and have a profile."""
    failed_by_leak: Profile | None
    """The profile of the latest recent run that a leak left without memory."""

    @property
    def has_enough_runs(self) -> bool:
        return len(self.runs) >= MIN_CALLS

    def is_for_visitors(self, app_has_visitors: bool) -> bool:
        """Return False for a function that only the app itself calls, such as one that compiles at start-up.

        If the app has had no visitor yet, a function with many calls, or with a call that was refused for
        lack of quota, is assumed to be for visitors.
        """
        if not self.recent or any(call.source != "python" for call in self.recent):
            return True
        was_refused = any(call.outcome == "quota_exceeded" for call in self.recent)
        return not app_has_visitors and (self.has_enough_runs or was_refused)

    @property
    def price(self) -> int:
        return quota.price(self.plan.size)

    def requests_s(self) -> list[int]:
        """Return the GPU seconds that calls request from ZeroGPU, as the function is declared now."""
        kind, fixed_s = self.plan.duration_kind, self.plan.requested_s
        if fixed_s is not None and not (kind == "auto" and self.has_enough_runs):
            return [fixed_s]
        return [c.requested_s for c in self.recent if c.requested_s is not None and c.duration_kind == kind]

    def runs_a_day(self, requested_s: float, held: Sequence[float] | None = None) -> dict[str, float]:
        """Estimate a visitor's runs per day with this reservation, by quota tier (anonymous, free or PRO)."""
        priced = [self.price * seconds for seconds in held or map(held_s, self.runs)]
        return {
            tier: quota.runs_a_day(daily_s, self.price * requested_s, priced)
            for tier, daily_s in quota.TIERS.items()
        }


def changes(before: dict[str, float], after: dict[str, float]) -> dict[str, Change]:
    return {tier: Change(before[tier], after[tier]) for tier in before}


def gather(store: Store, name: str, declared: Declared | None, settings: Settings) -> Usage | None:
    recent = store.latest_handled_calls(_RECENT_CALLS, name)
    if declared is not None:
        plan, spec = declared.plan, declared.spec
        priority, limits = str(spec.priority), (spec.time_limit or None, spec.memory_mb)
    else:
        # A call that was refused early does not record how its function was declared.
        known = [call for call in recent if call.setup is not None and call.fallback_reason is None]
        last = next((call for call in known if call.requested_s or not call.duration_scale), None)
        if last is None:
            return None
        is_constant = last.duration_kind in ("default", "fixed")
        plan = ReservationPlan(
            last.setup,
            last.duration_kind,
            last.duration_scale,
            last.size,
            last.requested_s if is_constant else None,
        )
        priority, limits = last.priority, (last.time_limit_s, last.memory_limit_mb)
    setup = plan.setup
    ceiling = next((settings._memory_ceiling(known) for known in PRIORITIES if known == priority), None)
    runs, since = store.latest_runs(name, setup, WINDOW), table.recent_since(store)
    # Older calls keep a profile only if they were slow, and would not show what is typical.
    succeeded = [call.id for call in runs if call.outcome == "ok" and call.started_at >= since]
    leaked = [call.id for call in runs[:_RECENT_CALLS] if call.cause == "memory_leak"]
    return Usage(
        name,
        runs,
        [call for call in recent if call.setup in (setup, None) and _has_same_time_limit(call, limits[0])],
        plan,
        *limits,
        not store.rollups.is_complete() or bool(store.query(_RAN_OUT, function=name)),
        None if ceiling is None else (f"{priority}_memory_mb", ceiling),
        Calls(profiled_calls(table.by_id(store, succeeded[:_PROFILED_CALLS]))),
        next((row.read_profile() for row in table.by_id(store, leaked[:1])), None),
    )


def _has_same_time_limit(call: StoredCall, time_limit_s: float | None) -> bool:
    """Return False for a `duration="auto"` call that had a different time limit.

    Such a call's reservation depended on the old limit, so it does not show what calls request now.
    """
    return call.duration_kind != "auto" or (call.time_limit_s or math.inf) == (time_limit_s or math.inf)
