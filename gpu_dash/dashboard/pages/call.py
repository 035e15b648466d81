"""The view of one call: its phases on a time line, its limits, why it failed, and its detail."""

from __future__ import annotations

from typing import NamedTuple

from ...history import StoredCall
from ...history.kinds import group_key
from ..charts import of_profiles
from ..formatting import PHASE_COLOURS
from ..rendering import render
from ..view import View
from .calls import calls_with_id


class Phase(NamedTuple):
    name: str
    colour: str
    start_s: float
    """The seconds from the visitor's request until the phase began."""
    seconds: float


def draw(view: View) -> str:
    wanted, engine = view.query.call or "", view.source.engine
    calls = calls_with_id(view, wanted)
    if len(calls) != 1:
        is_running = engine is not None and any(call.id.startswith(wanted) for call in engine.calls())
        return render("pages/no_call.html", view=view, calls=calls, is_running=is_running)
    (call,) = calls
    return render(
        "pages/call.html",
        view=view,
        call=call,
        found=view.source.explain(view.store, call),
        phases=_phases(call),
        group=group_key(call),
        charts=of_profiles,
        is_emulated=view.source.is_emulated,
    )


def _phases(call: StoredCall) -> list[Phase]:
    """Return the phases that the call went through, in order.

    A part of the overhead comes before the run. Only its total is measured, so it is shown last.
    """
    durations = {
        "Gradio's queue": call.queue_s,
        "wait": call.wait_s,
        "cold start": call.startup_s if call.cold else None,
        "run": call.run_s,
        "overhead": call.overhead_s,
    }
    phases, start_s = [], 0.0
    for name, seconds in durations.items():
        if seconds is not None:
            phases.append(Phase(name, PHASE_COLOURS[name], start_s, seconds))
            start_s += seconds
    return phases
