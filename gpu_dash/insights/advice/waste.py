"""Advice on GPU seconds that give no result: cold starts, and input that is refused too late."""

from __future__ import annotations

import collections
import itertools
import statistics
from collections.abc import Iterator

from ...core.source_files import without_folder
from ...history import StoredCall
from ...history.kinds import error_place
from ...history.rows import held_s
from ..cures import INPUT_ERRORS
from .evidence import Usage, changes
from .items import Advice

_EARLY_SHARE = 0.1
"""An error counts as an input check if it is raised within this fraction of the median run time.

A median under 1 s counts as 1 s.
"""
_LATEST_CALLS = 100
_MIN_COLD_SHARE = 0.3
_MIN_COLD_TIME_SHARE = 0.2


def advise(usage: Usage) -> Iterator[Advice]:
    yield from filter(None, [_late_checks(usage), _cold_starts(usage)])


def _late_checks(usage: Usage) -> Advice | None:
    finished = [call.run_s or 0 for call in usage.runs if call.outcome == "ok"]
    early_s = _EARLY_SHARE * max(1, statistics.median(finished or [0]))
    # If `check=` has caught an error type since the function last raised it, that error is already fixed.
    checked_at = {
        call.error_type: call.started_at for call in usage.recent[::-1] if call.outcome == "rejected"
    }
    latest = usage.runs[:_LATEST_CALLS]
    errors = [
        call
        for call in latest
        if call.outcome == "error"
        and call.error_type in INPUT_ERRORS
        and not call.cause
        and (call.run_s or 0) < early_s
    ]
    last_at = {call.error_type: call.started_at for call in errors[::-1]}
    errors = [call for call in errors if last_at[call.error_type] > checked_at.get(call.error_type, 0)]
    if len(errors) < 3 or not finished:
        return None
    ((kind, place), _), *_ = collections.Counter(
        (c.error_type, without_folder(error_place(c))) for c in errors
    ).most_common()
    evidence = (
        f"{len(errors)} of its last {len(latest)} calls failed as soon as they had their device, which "
        f"suggests bad input. The commonest is {kind}{place and f' at {place}'}."
    )
    effect = "Those calls would be refused at once, with no wait for a device."
    if usage.plan.size is not None:
        restarts = (call.startup_s or 0 for call, before in itertools.pairwise(latest) if before in errors)
        lost_s = sum(map(held_s, errors)) + sum(restarts)
        effect += f" With the cold starts that followed them, they cost {lost_s:,.1f} s of quota."
    paste_in = "the decorator, with those tests moved to a function of the same arguments"
    title = "Input is checked inside the GPU window" if usage.plan.size else "Input is checked too late"
    return Advice("check", usage.name, title, evidence, "check=validate", effect, paste_in)


def _cold_starts(usage: Usage) -> Advice | None:
    requests, cold = usage.requests_s(), [call for call in usage.runs if call.cold]
    startup_s, all_s = sum(call.startup_s or 0 for call in cold), sum(map(held_s, usage.runs))
    if (
        not requests
        or len(cold) < _MIN_COLD_SHARE * len(usage.runs)
        or startup_s < max(_MIN_COLD_TIME_SHARE * all_s, len(cold) / 2)
    ):
        return None
    retired = {
        call.id for call, before in itertools.pairwise(usage.runs) if call.cold and _ends_its_worker(before)
    }
    evidence = (
        f"{len(cold):,} of its last {len(usage.runs):,} calls started a worker, at "
        f"{startup_s / len(cold):.1f} s each: {100 * startup_s / all_s:.0f} % of the time held. "
        f"{len(retired):,} came after a call that failed."
    )
    if len(retired) > len(cold) / 2:
        paste, paste_in = "check=validate", "the decorator, if the failures come from the input"
        effect = "A worker that raises is retired. Without those failures, its next call would start warm."
        held = [held_s(call) - (call.startup_s or 0) * (call.id in retired) for call in usage.runs]
    else:
        paste, paste_in = 'model.to("cuda", torch.bfloat16)', "the line that loads the weights"
        effect = (
            "A worker starts by moving all the app's weights to its GPU. If they are float32 now, this at "
            "best halves that. Functions that always run in a row can be made one, and share a worker."
        )
        held = [held_s(call) - (call.startup_s or 0) / 2 for call in usage.runs]
    requested_s = statistics.fmean(requests)
    runs = changes(usage.runs_a_day(requested_s), usage.runs_a_day(requested_s, held))
    return Advice("cold_starts", usage.name, "Many calls start cold", evidence, paste, effect, paste_in, runs)


def _ends_its_worker(call: StoredCall) -> bool:
    return call.outcome not in ("ok", "cancelled") and call.error_type != "mark_failed"
