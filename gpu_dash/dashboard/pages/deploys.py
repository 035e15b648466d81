"""The Deploys page: what one deploy changed and what that did, and a list of the others."""

from __future__ import annotations

import contextlib
import math

from ...insights.deploys import changes, comparison, report, timeline
from ...insights.deploys.timeline import Deploy
from ..rendering import render
from ..view import View

_MAX_LISTED = 30
_MAX_COMPARED = 10
"""Only this many of the listed deploys show their regressions, as each comparison reads hundreds of calls."""


def draw(view: View) -> str:
    since, until = view.selection.since, view.selection.until
    in_range = [each for each in view.deploys if each.started_at < until and each.replaced_at > since]
    chosen = _named(view, view.query.deploy) if view.query.deploy else next(iter(in_range), None)
    return render(
        "pages/deploys.html",
        view=view,
        chosen=chosen and report.Report(chosen),
        listed=in_range[:_MAX_LISTED],
        unlisted=len(view.deploys) - len(in_range[:_MAX_LISTED]),
        regressions_of=view.source.regressions_of,
        max_compared=_MAX_COMPARED,
        pins_by_place=changes.pins_by_place,
        diff_command=changes.diff_command,
        min_calls=comparison.MIN_CALLS,
        calls_before=report.CALLS_BEFORE,
        calls_after=report.CALLS_AFTER,
        calls_link=lambda deploy, **filters: _link_to_calls(view, deploy, **filters),
    )


def _named(view: View, key: str) -> Deploy | None:
    deploy_id, _, at = key.partition("-")
    with contextlib.suppress(ValueError):
        return timeline.find(view.deploys, deploy_id, float(at or math.inf))
    return None


def _link_to_calls(view: View, deploy: Deploy, **filters: str | None) -> str:
    until = min(deploy.replaced_at, deploy.started_at + 10 * 365 * 86_400)
    return view.query.link_to("calls", since=deploy.started_at, until=until, **filters)
