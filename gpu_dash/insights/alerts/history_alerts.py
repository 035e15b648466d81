"""The alerts that need the stored history: a failure that is new, and a regression."""

from __future__ import annotations

import time
from collections.abc import Collection

from ...history import Store, call_table
from ...history.selection import NOT_FAULTS
from ..deploys import origins, timeline
from ..deploys.report import Report, describe_failure
from .outbox import Outbox

NEW_FAILURES_PER_HOUR = 5
"""A broken deploy can fail in dozens of ways at once. Any more wait, for as long as they count as new."""
_HOUR_S = 3600
_NOT_FAILURES = (*NOT_FAULTS, "busy", "no_gpu")
_FIRST_OF_NEW_KINDS = f"""calls WHERE started_at >= :since AND rowid IN (
    SELECT (SELECT rowid FROM calls WHERE kind = number ORDER BY started_at LIMIT 1)
    FROM kinds WHERE outcome NOT IN {_NOT_FAILURES!r}
)"""


def report_new_failures(outbox: Outbox, store: Store, verdict: str, functions: Collection[str]) -> None:
    """Send an alert for each way of failing that these functions first showed in the last hour."""
    since = time.time() - _HOUR_S
    recent = call_table.select(store, _FIRST_OF_NEW_KINDS, since=since)
    firsts = origins.first_calls(store, (call for call in recent if call.function in functions))
    for call in sorted(firsts.values(), key=lambda call: call.started_at):
        if call.started_at >= since and outbox.count_sent("new_failure", since) < NEW_FAILURES_PER_HOUR:
            reason = f"{call.function} failed in a way that it had not before ({describe_failure(call)})."
            alert = outbox.alert("new_failure", verdict, reason, call=call.id)
            outbox.send_once(f"new_failure {origins.identity(call)}", alert)


def report_regressions(
    outbox: Outbox, store: Store, verdict: str, functions: Collection[str], deploy_id: str | None
) -> None:
    """Send an alert for each regression of these functions in the running deploy."""
    if (deploy := timeline.find(timeline.read(store), deploy_id)) is None or deploy.previous is None:
        return
    for function, kind, reason in (report := Report(deploy)).regressions:
        if function in functions:
            earlier, _, later = report.baseline(function)
            if later is deploy:
                reason += f" It began with deploy {deploy.id}: {deploy.summary}."
            alert = outbox.alert("regression", verdict, reason, deploy=deploy.key)
            outbox.send_once(f"regression {earlier.id} {later.id} {kind} {function}", alert)
