"""The Overview page, which says whether the app is broken and what to do about it."""

from __future__ import annotations

from ..charts import over_time
from ..rendering import render
from ..view import View
from . import failures


def draw(view: View) -> str:
    return render("pages/overview.html", view=view, charts=over_time, failure_rows=failures.rows)
