"""The Resources page: each device's memory, now and over time, and what the calls and the hardware cost."""

from __future__ import annotations

from ...insights import cost
from ..charts import of_calls, over_time
from ..rendering import render
from ..view import View


def draw(view: View) -> str:
    is_priced = view.is_maintainer and view.source.price_per_hour() is not None
    return render(
        "pages/resources.html",
        view=view,
        charts=over_time,
        timeline=of_calls.timeline,
        estimate_cost=_estimate_cost if is_priced else None,
    )


def _estimate_cost(view: View) -> cost.Cost | None:
    view.require_totals()
    engine, price = view.source.engine, view.source.price_per_hour() or 0
    own_run = None if engine is None else engine.history.events.run
    return cost.estimate(view.store, view.selection, price, view.device_kind == "gpu", own_run)
