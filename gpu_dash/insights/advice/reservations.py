"""Advice on `duration`: too long, so long that it locks visitors out, or so short that calls are cut."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence

from ...core import quota
from ...durations import bounds
from ...history import StoredCall
from .evidence import Evidence, changes, held_s
from .items import TIER_NAMES, Advice

_MOST_CUT = 0.01
_PLAINLY_CUT = 10
"""So many need no other calls to go by."""
_WORTH_A_CHANGE = 1.1
"""In an anonymous visitor's runs."""
_LEAST_S = 6
"""A constant cannot back off, and less than this gains a visitor next to nothing."""
_LOCKED_SHARE = 0.05
_LIMIT_TO_DURATION_S = 10


def advise(seen: Evidence) -> Iterator[Advice]:
    scale, requests = seen.plan.conditions.duration_scale, seen.requests_s()
    if scale is None or not requests:
        return
    kind, requested_s = seen.plan.conditions.duration_kind, statistics.fmean(requests)
    is_constant = kind in ("default", "fixed")
    alike = seen.runs if is_constant else [call for call in seen.runs if call.duration_kind == kind]
    cut = _cut_under(alike, requested_s if is_constant else 0)
    if cut and (seen.is_enough or len(cut) >= _PLAINLY_CUT):
        yield _too_tight(seen, cut, requested_s, _longer_duration(seen.runs, cut, scale, seen.time_limit_s))
        return
    duration = None
    if kind != "auto" and not cut:
        duration = better_duration(seen.runs, requested_s, scale, seen.time_limit_s, seen.price)
    locked = _lockout(seen, requests, scale)
    if duration is None:
        yield from filter(None, [locked])
        return
    advice = _too_long(seen, requested_s, duration, round(duration * scale))
    if locked is not None:
        evidence = f"{locked.evidence} {advice.evidence}"
        advice = advice._replace(kind=locked.kind, title=locked.title, evidence=evidence)
    yield advice


def _need_s(runs: Sequence[StoredCall], time_limit_s: float | None) -> float:
    usual_s = statistics.median([call.work_s for call in runs if call.outcome == "ok"] or [0])
    return max(_LEAST_S, bounds.calibrate(runs, [usual_s] * len(runs)).reservation_s(usual_s, time_limit_s))


def _longer_duration(
    runs: Sequence[StoredCall], cut: list[StoredCall], scale: float, time_limit_s: float | None
) -> int:
    got_s = max(call.requested_s or 0 for call in cut)
    return quota.duration_for(max(got_s + 1, min(_need_s(runs, time_limit_s), 4 * got_s + _LEAST_S)), scale)


def better_duration(
    runs: Sequence[StoredCall], requested_s: float, scale: float, time_limit_s: float | None, price: int = 1
) -> int | None:
    """The constant to declare in place of one that asks for this, if it is worth a change."""
    if cut := _cut_under(runs, requested_s):
        return _longer_duration(runs, cut, scale, time_limit_s)
    if sum(call.outcome == "ok" for call in runs) < bounds.LEAST_CALLS:
        return None
    duration = quota.duration_for(_need_s(runs, time_limit_s), scale)
    held = [price * held_s(call) for call in runs]
    for daily_s in quota.TIERS.values():  # The lowest tier that it would let in.
        before, after = (quota.runs_a_day(daily_s, price * s, held) for s in (requested_s, duration * scale))
        if after:
            return duration if after >= _WORTH_A_CHANGE * before else None
    return None


def _cut_under(runs: Sequence[StoredCall], requested_s: float) -> list[StoredCall]:
    """The calls that a reservation of at least this was too short for, if they are too many."""
    under = [call for call in runs if (call.requested_s or 0) >= requested_s]
    cut = [call for call in bounds.cut_by_reservation(runs) if (call.requested_s or 0) >= requested_s]
    return cut if len(cut) >= 2 and len(cut) > _MOST_CUT * len(under) else []


def _too_long(seen: Evidence, requested_s: float, duration: int, new_s: int) -> Advice:
    held = [held_s(call) for call in seen.runs if call.outcome == "ok"]
    evidence = (
        f"It asks for {requested_s:,.0f} s, but its last {len(held):,} completed calls held the GPU for "
        f"{statistics.fmean(held):.1f} s on average and {max(held):.1f} s at most."
    )
    effect = f"It would ask for {new_s:,} s, and under 1 % of calls would be cut short."
    if new_s * seen.price > quota.TIERS["anonymous"]:
        effect += " That is still more than an anonymous visitor has: only quicker work would let them in."
    if new_s > 3 * statistics.fmean(held) + 3:
        effect += ' Times vary widely: if the arguments explain that, duration="auto" asks for less still.'
    runs = changes(seen.runs_a_day(requested_s), seen.runs_a_day(new_s))
    title = "A shorter reservation gives visitors more runs"
    return Advice("duration", seen.name, title, evidence, f"duration={duration}", effect, runs_a_day=runs)


def _too_tight(seen: Evidence, cut: list[StoredCall], requested_s: float, duration: int) -> Advice:
    new_s = round(duration * (seen.plan.conditions.duration_scale or 1))
    share = len(cut) / len(seen.runs)
    evidence = (
        f"{len(cut):,} of its last {len(seen.runs):,} calls outlasted their reservation, of up to "
        f"{max(call.requested_s or 0 for call in cut):,} s. How long they needed is not known."
    )
    effect = (
        f"It would ask for {new_s:,} s. That rests on lower bounds, so it may still be too little and the "
        "runs after are an upper limit. Look again after some more calls."
    )
    if new_s * seen.price > quota.TIERS["anonymous"]:
        effect += " It is more than an anonymous visitor has."
    before = {tier: runs * (1 - share) for tier, runs in seen.runs_a_day(requested_s).items()}
    runs = changes(before, seen.runs_a_day(new_s))
    title = "Its reservation cuts calls short"
    return Advice("cut_short", seen.name, title, evidence, f"duration={duration}", effect, runs_a_day=runs)


def _lockout(seen: Evidence, requests: list[int], scale: float) -> Advice | None:
    """A constant locks visitors out whatever is measured, so that needs no calls."""
    is_constant = requests == [seen.plan.requested_s]
    if not is_constant and len(requests) < bounds.LEAST_CALLS:
        return None
    over = {tier: [s for s in requests if s * seen.price > daily_s] for tier, daily_s in quota.TIERS.items()}
    locked = [tier for tier in over if len(over[tier]) > _LOCKED_SHARE * len(requests)]
    if not locked:
        return None
    lowest, daily_s = locked[0], quota.TIERS[locked[0]]
    who = " and ".join(filter(None, [", ".join(TIER_NAMES[t] for t in locked[:-1]), TIER_NAMES[locked[-1]]]))
    cost = f"{max(requests) * seen.price:,} s of quota"
    evidence = f"Each call asks for {cost}"
    if not is_constant:
        evidence = f"{len(over[lowest])} of its last {len(requests)} calls asked for too much, up to {cost}"
    evidence += f", and an anonymous visitor has {daily_s} s a day."
    title = f"Its reservation locks out {who} visitors"
    return Advice(
        "lockout", seen.name, title, evidence, *_way_in(seen, math.floor(daily_s / seen.price / scale), scale)
    )


def _way_in(seen: Evidence, most: int, scale: float) -> tuple[str | None, str]:
    """The line that keeps the duration to `most`, unless it would stop the calls; and its effect."""
    whole = [call for call in seen.runs if call.outcome in ("ok", *bounds.CUT_SHORT)]
    if seen.plan.conditions.duration_kind == "auto":
        limit_s = most - _LIMIT_TO_DURATION_S
        paste, longer = f"time_limit={limit_s}", sum((call.run_s or 0) > limit_s for call in whole)
        effect = f"Its default, for while it learns and for new inputs, would be {most * scale:.0f} s."
    else:
        paste, longer = f"duration={most}", sum(held_s(call) > most * scale for call in whole)
        effect = f"It would reserve {most * scale:.0f} s, the most that lets them in, once."
    if longer > _MOST_CUT * len(whole):
        stopped = f"{longer:,} of its last {len(whole):,} calls"
        return None, f"Only quicker work would let them in: {paste} would have stopped {stopped}."
    return paste, effect + (
        "" if seen.is_enough else " Whether its calls fit in that has not been measured yet."
    )
