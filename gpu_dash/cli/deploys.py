"""`gpu-dash deploys`: says what each deploy changed, and what that did to the calls."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from ..config import parsers
from ..core.text import printable
from ..dashboard import formatting
from ..history.kinds import error_place
from ..insights.deploys import changes, timeline
from . import common

if TYPE_CHECKING:
    from ..insights.deploys.comparison import Comparison, Measure
    from ..insights.deploys.report import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--limit",
        type=common.argument_type(parsers.count),
        default=20,
        help="how many deploys to show, newest first (default: %(default)s)",
    )
    common.add_json_option(parser)
    common.add_history_options(parser)
    parser.set_defaults(run=_deploys)


def _deploys(arguments: argparse.Namespace) -> int:
    from ..insights.deploys.report import Report  # It imports NumPy, which most commands do not need.

    with common.open_history(arguments) as (_, stored):
        deploys = timeline.read(stored.store)
        reports, older = [*map(Report, deploys[: arguments.limit])], max(0, len(deploys) - arguments.limit)
        parts = ["\n".join(map(printable, _lines(report))) for report in reports]
        parts += [f"And {older:,} older. --limit shows more."] if older else []
        data = {"deploys": [report.as_json() for report in reports], "older": older}
    common.print_result(
        arguments, data, "\n\n".join(parts) or "No deploy is on record. The app's next start is the first."
    )
    return 1 if stored.problems else 0


def _lines(report: Report) -> Iterator[str]:
    deploy = report.deploy
    when = common.utc_time(deploy.started_at)
    yield f"{deploy.id}, at {when}{f', {deploy.starts:,} starts' * (deploy.starts > 1)}: {deploy.summary}"
    if unnamed := [text for change in deploy.changes if (text := change.describe()) not in deploy.summary]:
        yield f"  Also: {'; '.join(unnamed)}"
    if diff := changes.diff_command(deploy.changes):
        yield f"  To see the edits: {diff}"
    for place, pins in changes.pins_by_place(deploy.changes).items():
        yield f"  To undo it, in {place}:"
        yield from (f"    {pin}" for pin in pins)
    yield from (f"  Regression: {regression.reason}" for regression in report.regressions)
    for comparison in report.functions:
        counts = f"{comparison.calls_before:,} calls before and {comparison.calls_after:,} after"
        earlier = report.baseline(comparison.function).deploy
        against = "" if earlier is deploy.previous else f", against {earlier.id}"
        yield f"  {comparison.function}, {counts}{against}:"
        yield from (f"    {line}" for line in _function_lines(report, comparison))
    if deploy.previous is not None and not report.functions:
        yield "  It has no calls to compare."


def _function_lines(report: Report, comparison: Comparison) -> Iterator[str]:
    measures: list[tuple[str, Measure, Callable[[float | None], str]]] = [
        ("failed", comparison.failures, formatting.percent),
        ("run time", comparison.run_s, formatting.seconds),
        ("peak memory", comparison.memory_mb, formatting.megabytes),
        ("cold start", comparison.cold_start_s, formatting.seconds),
    ]
    for name, (verdict, before, after, _), show in measures:
        if before is not None or after is not None:
            yield f"{name:<12} {show(before)} to {show(after)}: {formatting.comparison(verdict)}"
    for call, count, _ in comparison.new_failures:
        what = ", ".join(filter(None, [call.outcome, call.error_type, call.cause, error_place(call)]))
        yield f"first seen   {what} (calls: {count:,}; the first is {call.id[:8]})"
    if grown := report.grown_line(comparison):
        times = f"from about {formatting.seconds(grown.before_s)} to {formatting.seconds(grown.after_s)}"
        yield f"grew most    {grown.frame.place}  {grown.frame.source}  ({times}, sampled)"
