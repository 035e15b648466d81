"""The Resources page: each device's memory, now and over time, and the seconds that calls have cost."""

from __future__ import annotations

from ..charts import of_calls, over_time
from ..rendering import render
from ..view import View


def draw(view: View) -> str:
    return render("pages/resources.html", view=view, charts=over_time, timeline=of_calls.timeline)
