"""Advice on GPU seconds that give no result: cold starts, and input that is refused too late."""

from __future__ import annotations

import collections
import itertools
import statistics
from collections.abc import Iterator

from ...history import StoredCall, rollups
from .evidence import Evidence, changes, held_s
from .items import Advice

_INPUT_ERRORS = ("Error", "ValueError", "TypeError", "AssertionError", "ValidationError", "mark_failed")
"""`Error` is Gradio's."""
_EARLY = 0.1
"""An error that comes within this share of a usual run, or as many seconds, comes before the work."""
_LATEST = 100
_MANY_COLD = 0.3
_COSTLY_COLD = 0.2


def advise(seen: Evidence) -> Iterator[Advice]:
    yield from filter(None, [_late_checks(seen), _cold_starts(seen)])


def _late_checks(seen: Evidence) -> Advice | None:
    whole = [call.run_s or 0 for call in seen.runs if call.outcome == "ok"]
    early_s = _EARLY * max(1, statistics.median(whole or [0]))
    # One that `check=` now catches has been dealt with.
    checked_at = {
        call.error_type: call.started_at for call in seen.recent[::-1] if call.outcome == "rejected"
    }
    latest = seen.runs[:_LATEST]
    errors = [
        call
        for call in latest
        if call.outcome == "error" and call.error_type in _INPUT_ERRORS and (call.run_s or 0) < early_s
    ]
    last_at = {call.error_type: call.started_at for call in errors[::-1]}
    errors = [call for call in errors if last_at[call.error_type] > checked_at.get(call.error_type, 0)]
    if len(errors) < 3 or not whole:
        return None
    ((kind, place), _), *_ = collections.Counter(
        (c.error_type, rollups.place_of(c)) for c in errors
    ).most_common()
    evidence = (
        f"{len(errors)} of its last {len(latest)} calls failed as soon as they had their device, which "
        f"suggests bad input. The commonest is {kind}{place and f' at {place}'}."
    )
    effect = "Those calls would be refused at once, with no wait for a device."
    if seen.plan.size is not None:
        restarts = (call.startup_s or 0 for call, before in itertools.pairwise(latest) if before in errors)
        lost_s = sum(map(held_s, errors)) + sum(restarts)
        effect += f" With the cold starts that followed them, they cost {lost_s:,.1f} s of quota."
    paste_in = "the decorator, with those tests moved to a function of the same arguments"
    title = "Input is checked inside the GPU window" if seen.plan.size else "Input is checked too late"
    return Advice("check", seen.name, title, evidence, "check=validate", effect, paste_in)


def _cold_starts(seen: Evidence) -> Advice | None:
    requests, cold = seen.requests_s(), [call for call in seen.runs if call.cold]
    startup_s, all_s = sum(call.startup_s or 0 for call in cold), sum(map(held_s, seen.runs))
    if (
        not requests
        or len(cold) < _MANY_COLD * len(seen.runs)
        or startup_s < max(_COSTLY_COLD * all_s, len(cold) / 2)
    ):
        return None
    retired = {call.id for call, before in itertools.pairwise(seen.runs) if call.cold and _retires(before)}
    evidence = (
        f"{len(cold):,} of its last {len(seen.runs):,} calls started a worker, at "
        f"{startup_s / len(cold):.1f} s each: {100 * startup_s / all_s:.0f} % of the time held. "
        f"{len(retired):,} came after a call that failed."
    )
    if len(retired) > len(cold) / 2:
        paste, paste_in = "check=validate", "the decorator, if the failures come from the input"
        effect = "A worker that raises is retired. Without those failures, its next call would start warm."
        held = [held_s(call) - (call.startup_s or 0) * (call.id in retired) for call in seen.runs]
    else:
        paste, paste_in = 'model.to("cuda", torch.bfloat16)', "the line that loads the weights"
        effect = (
            "A worker starts by moving all the app's weights to its GPU. If they are float32 now, this at "
            "best halves that. Functions that always run in a row can be made one, and share a worker."
        )
        held = [held_s(call) - (call.startup_s or 0) / 2 for call in seen.runs]
    requested_s = statistics.fmean(requests)
    runs = changes(seen.runs_a_day(requested_s), seen.runs_a_day(requested_s, held))
    return Advice("cold_starts", seen.name, "Many calls start cold", evidence, paste, effect, paste_in, runs)


def _retires(call: StoredCall) -> bool:
    return call.outcome not in ("ok", "cancelled") and call.error_type != "mark_failed"
