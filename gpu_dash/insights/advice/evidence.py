"""What advice is made from: a function's latest calls, and how it is declared now."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...config.settings import Settings
from ...core import quota
from ...core.call_state import CallSpec, ReservationPlan
from ...core.records import PRIORITIES
from ...durations.bounds import LEAST_CALLS
from ...durations.learner import WINDOW
from ...history import Store, StoredCall
from ...history.rows import DAY_S
from .items import Change

_RECENT = 100
_RAN_OUT = (
    f"SELECT 1 FROM failures WHERE width = {DAY_S} AND function = :function AND outcome = 'out_of_memory'"
)


class Declared(NamedTuple):
    spec: CallSpec
    plan: ReservationPlan


class App(NamedTuple):
    settings: Settings
    is_durable: bool
    functions: dict[str, Declared | None] | None = None
    """Those of the running app. Without one, the latest calls say how each was declared."""
    queue_size: int | None = None
    """Of the running app, if it is on ZeroGPU."""


class Evidence(NamedTuple):
    """Only calls of the present code and card count. The lists are newest first."""

    name: str
    runs: list[StoredCall]
    recent: list[StoredCall]
    """Refused calls too."""
    plan: ReservationPlan
    time_limit_s: float | None
    memory_mb: float | None
    has_run_out: bool
    """Of a device's memory, ever, with any code or size."""
    ceiling: tuple[str, float] | None
    """The setting that bounds its `memory_mb`, and its value."""

    @property
    def is_enough(self) -> bool:
        return len(self.runs) >= LEAST_CALLS

    def is_for_visitors(self, app_has_visitors: bool) -> bool:
        """Return False for a function that only the app itself calls, such as one that compiles at start-up.

        Until the app has had a visitor, many calls or a refused one stand for visitors' calls.
        """
        if not self.recent or any(call.source != "python" for call in self.recent):
            return True
        was_refused = any(call.outcome == "quota_exceeded" for call in self.recent)
        return not app_has_visitors and (self.is_enough or was_refused)

    @property
    def price(self) -> int:
        return quota.price(self.plan.size)

    def requests_s(self) -> list[int]:
        """What calls ask for, as the function is declared now."""
        kind, fixed_s = self.plan.conditions.duration_kind, self.plan.requested_s
        if fixed_s is not None and not (kind == "auto" and self.is_enough):
            return [fixed_s]
        return [c.requested_s for c in self.recent if c.requested_s is not None and c.duration_kind == kind]

    def runs_a_day(self, requested_s: float, held: Sequence[float] | None = None) -> dict[str, float]:
        priced = [self.price * seconds for seconds in held or map(held_s, self.runs)]
        return {
            tier: quota.runs_a_day(daily_s, self.price * requested_s, priced)
            for tier, daily_s in quota.TIERS.items()
        }


def held_s(call: StoredCall) -> float:
    """As its visitor is charged."""
    return (call.startup_s or 0) + call.work_s


def changes(before: dict[str, float], after: dict[str, float]) -> dict[str, Change]:
    return {tier: Change(before[tier], after[tier]) for tier in before}


def gather(store: Store, name: str, declared: Declared | None, settings: Settings) -> Evidence | None:
    recent = store.latest_calls(_RECENT, name)
    if declared is not None:
        plan, spec = declared.plan, declared.spec
        priority, limits = str(spec.priority), (spec.time_limit or None, spec.memory_mb)
    else:
        # A call that was turned away early lacks some of these.
        known = [call for call in recent if call.setup is not None and call.fallback_reason is None]
        last = next((call for call in known if call.requested_s or not call.duration_scale), None)
        if last is None:
            return None
        is_constant = last.duration_kind in ("default", "fixed")
        plan = ReservationPlan(last.conditions, last.size, last.requested_s if is_constant else None)
        priority, limits = last.priority, (last.time_limit_s, last.memory_limit_mb)
    setup = plan.conditions.setup
    ceiling = next((settings._memory_ceiling(known) for known in PRIORITIES if known == priority), None)
    return Evidence(
        name,
        store.latest_runs(name, setup, WINDOW),
        [call for call in recent if call.setup in (setup, None) and _is_as_now(call, limits[0])],
        plan,
        *limits,
        bool(store.query(_RAN_OUT, function=name)),
        None if ceiling is None else (f"{priority}_memory_mb", ceiling),
    )


def _is_as_now(call: StoredCall, time_limit_s: float | None) -> bool:
    """What "auto" asks for depends on the time limit."""
    return call.duration_kind != "auto" or (call.time_limit_s or math.inf) == (time_limit_s or math.inf)
