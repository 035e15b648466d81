"""The Functions page: where each function's time and memory go, and what its limits and reservation are."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from ...core.call_state import CallSpec, ReservationPlan
from ...core.records import SOURCES
from ...durations.bounds import MIN_CALLS
from ...history import StoredCall, search
from ...insights.explain.call import GPU_CAVEAT
from ...insights.explain.functions import MIN_COMPARED_CALLS, FunctionProfile, function_profile
from ...insights.summaries import Totals
from ..charts import of_calls, of_profiles, over_time
from ..rendering import render
from ..view import View

_MAX_FUNCTIONS = 50
_CALLS_SEARCHED = 20
_PLOTTED_CALLS = 150


class Limits(NamedTuple):
    """How a function is declared. If this process does not define it, this comes from its latest call."""

    priority: str
    time_limit_s: float
    memory_mb: float | None
    requested_s: int | None
    duration_kind: str | None
    size: str | None
    in_verdict: bool = True
    is_declared: bool = True


def draw(view: View) -> str:
    wanted = view.query.function
    return render(
        "pages/functions.html",
        view=view,
        charts=over_time,
        predictions=of_calls.predictions,
        listed=_listed,
        limits=_limits,
        traffic=_traffic,
        learners={
            name: own for name, own in sorted(view.source.learners().items()) if wanted in (None, name)
        },
        min_calls=MIN_CALLS,
        function_to_explain=_function_to_explain,
        merged_profile=_merged_profile,
        latest_calls=_latest_calls,
        input_charts=of_profiles,
        GPU_CAVEAT=GPU_CAVEAT,
        MIN_COMPARED_CALLS=MIN_COMPARED_CALLS,
    )


def _function_to_explain(view: View) -> str | None:
    """Return the chosen function, or else the one whose calls ran the longest in all."""
    if view.query.function is not None:
        return view.query.function
    with contextlib.suppress(Exception):  # The panels above say why there are no totals.
        totals = view.summary.by_function
        return max(totals, key=lambda name: totals[name].sums["run_s"], default=None)
    return None


# These two return a function that reads on first use, so that an error in it replaces only one panel.


def _merged_profile(view: View, name: str) -> Callable[[], FunctionProfile | None]:
    return functools.cache(lambda: function_profile(view.store, view.selection._replace(function=name)))


def _latest_calls(view: View, name: str) -> Callable[[], list[StoredCall]]:
    def read() -> list[StoredCall]:
        selected = search.CallFilter(view.selection._replace(function=name))
        return search.find_calls(view.store, selected, limit=_PLOTTED_CALLS).calls

    return functools.cache(read)


def _listed(view: View) -> tuple[dict[str, Totals | None], int]:
    """Return the totals of the functions to list, the most used first, and how many are left out."""
    declared = [name for name in view.source.specs() if view.query.function in (None, name)]
    totals = view.summary.by_function
    calls = dict.fromkeys(declared, 0) | {name: own.call_count() for name, own in totals.items()}
    names = sorted(calls, key=lambda name: (-calls[name], name))
    return {name: totals.get(name) for name in names[:_MAX_FUNCTIONS]}, max(0, len(names) - _MAX_FUNCTIONS)


def _limits(view: View) -> dict[str, Limits]:
    engine = view.source.engine
    specs, plans = view.source.specs(), {} if engine is None else engine.registry.plans()
    found = {name: _limits_of(view, name, specs.get(name), plans.get(name)) for name in _listed(view)[0]}
    return {name: limits for name, limits in found.items() if limits is not None}


def _limits_of(view: View, name: str, spec: CallSpec | None, plan: ReservationPlan | None) -> Limits | None:
    calls = view.store.latest_calls(_CALLS_SEARCHED, name)
    last = next((call for call in calls if call.outcome != "queue_full"), None)
    # What the last call asked for stands in for a reservation that varies, or that is no longer declared.
    asked = (None, None, None) if last is None else (last.requested_s, last.duration_kind, last.size)
    if plan is not None:
        varies = plan.duration_kind in ("auto", "callable")
        asked = (asked[0] if varies else plan.requested_s), plan.duration_kind, plan.size
    if spec is not None:
        return Limits(spec.priority, spec.time_limit, spec.memory_mb, *asked, spec.in_verdict)
    if last is None:
        return None
    return Limits(
        last.priority, last.time_limit_s or math.inf, last.memory_limit_mb, *asked, is_declared=False
    )


def _traffic(totals: Totals) -> dict[str, int]:
    """Return the percentage of calls from each source. Those that only a later version knows are "other"."""
    counts: dict[str, float] = {source: totals.sums[source] for source in SOURCES}
    counts["other"] = totals.call_count() - sum(counts.values())
    return {
        source: max(1, round(100 * count / totals.call_count())) for source, count in counts.items() if count
    }
