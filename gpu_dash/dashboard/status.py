"""Gathers what `gpu-dash status` shows about an app: its verdict, failures, last deploy and advice."""

from __future__ import annotations

import asyncio
import logging
import time
from typing import Any

from ..core.clock import DAY_S
from ..core.records import CAUSED_BY_VISITOR
from ..history.recovery import retry_if_replaced
from ..history.selection import Selection
from ..insights import cures
from ..insights.alerts import recovery
from ..insights.deploys import origins, timeline
from ..insights.deploys.report import Report
from ..insights.failure_groups import failure_groups
from .auth import Role
from .sources import DataSource

MAX_FAILURES = MAX_ADVICE = 5
MAX_CHANGES = 20
DETAILS_WAIT_S = 7
_MAX_FUNCTIONS = 200

log = logging.getLogger("gpu_dash")


async def answer(source: DataSource, role: Role, with_details: bool) -> dict[str, Any]:
    """Return what a viewer with this role may know. If the history hangs, the verdict still comes."""
    found: dict[str, Any] = {"role": role.name.lower()}
    if role is Role.STRANGER:
        return found
    if source.engine is None:
        found |= {"verdict": "idle", "reason": "It serves stored history, and runs no calls."}
    else:
        verdict = source.engine.verdict()
        found |= {"verdict": verdict.word, "reason": verdict.reason}
        failing, unproven, is_working = recovery.evidence(source.engine.health_state())
        found["evidence"] = failing[:_MAX_FUNCTIONS], unproven[:_MAX_FUNCTIONS], is_working
    if with_details and role is Role.MAINTAINER:
        try:
            reading = asyncio.to_thread(retry_if_replaced, lambda: details(source))
            found["details"] = await asyncio.wait_for(reading, DETAILS_WAIT_S)
        except Exception:
            log.debug("The details for `gpu-dash status` could not be read.", exc_info=True)
    return found


def details(source: DataSource) -> dict[str, Any]:
    """Return the details for a maintainer. They have no error text, which a visitor could have written."""
    store, now = source.store(), time.time()
    groups = failure_groups(store, Selection(now - DAY_S, now))
    groups = sorted(groups, key=lambda group: group.outcome in CAUSED_BY_VISITOR)[:MAX_FAILURES]
    began_in = origins.began_in(store, store.calls_by_id(group.last_id for group in groups))
    failures = [
        {
            "function": group.function,
            "outcome": group.outcome,
            "error_type": group.error_type or None,
            "cause": group.cause or None,
            "place": group.place or None,
            "calls": group.calls,
            "last_at": group.last_at,
            "last_call": group.last_id,
            "began_in": began_in[group.last_id].id if group.last_id in began_in else None,
            "cure": cures.what_to_try(group.outcome, group.error_type, group.cause),
        }
        for group in groups
    ]
    deploy = None
    for newest in timeline.read(store)[:1]:
        deploy = {
            "id": newest.id,
            "started_at": newest.started_at,
            "summary": newest.summary,
            "changes": [change._replace(files=())._asdict() for change in newest.changes[:MAX_CHANGES]],
            "regressions": [regression._asdict() for regression in Report(newest).regressions[:MAX_CHANGES]],
        }
    advice = [item.as_json() for item in source.advice(store).advice[:MAX_ADVICE]]
    return {"failures": failures, "deploy": deploy, "advice": advice}
