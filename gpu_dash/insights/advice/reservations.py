"""Advice on `duration`: too long, so long that it locks visitors out, or so short that calls are cut."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence

from ... import quota
from ...durations import bounds
from ...history import StoredCall
from ...history.rows import held_s
from .evidence import Evidence, changes
from .items import TIER_NAMES, Advice

_MOST_CUT = 0.01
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
    requested_s, duration = statistics.fmean(requests), None
    if seen.is_enough and seen.plan.conditions.duration_kind != "auto":
        most_s = max(requests) if len(requests) == 1 else math.inf
        cut = _cut_under(seen.runs, requests[0] if len(requests) == 1 else 0)
        duration = better_duration(seen.runs, requested_s, scale, seen.time_limit_s, seen.price, bool(cut))
        if duration and cut:
            yield _too_tight(seen, cut, requested_s, duration, round(duration * scale))
            return
        duration = duration if duration and round(duration * scale) < most_s else None
    locked = _lockout(seen, requests, scale)
    if duration is None:
        yield from filter(None, [locked])
        return
    advice = _too_long(seen, requested_s, duration, round(duration * scale))
    if locked is not None:
        evidence = f"{locked.evidence} {advice.evidence}"
        advice = advice._replace(kind=locked.kind, title=locked.title, evidence=evidence)
    yield advice


def better_duration(
    runs: Sequence[StoredCall],
    requested_s: float,
    scale: float,
    time_limit_s: float | None,
    price: int = 1,
    is_tight: bool | None = None,
) -> int | None:
    """The constant to declare, if it is worth a change."""
    whole = [call.run_s for call in runs if call.outcome == "ok" and call.run_s is not None]
    if is_tight is None:
        is_tight = bool(_cut_under(runs, requested_s))
    if len(whole) < bounds.LEAST_CALLS and not is_tight:
        return None
    usual_s = statistics.median(whole or [0])
    need_s = bounds.calibrate(runs, [usual_s] * len(runs)).reservation_s(usual_s, time_limit_s)
    duration = quota.duration_for(max(need_s, _LEAST_S, (requested_s + 1) * is_tight), scale)
    if is_tight:
        return duration
    held = [price * held_s(call) for call in runs]
    for daily_s in quota.TIERS.values():  # The lowest tier that it would let in.
        before, after = (quota.runs_a_day(daily_s, price * s, held) for s in (requested_s, duration * scale))
        if after:
            return duration if after >= _WORTH_A_CHANGE * before else None
    return None


def _cut_under(runs: Sequence[StoredCall], requested_s: float) -> list[StoredCall]:
    """The calls that a reservation of at least this was too short for, if they are too many."""
    under = [call for call in runs if (call.requested_s or 0) >= requested_s]
    cut = [call for call in under if call.outcome == "reservation_exceeded"]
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


def _too_tight(
    seen: Evidence, cut: list[StoredCall], requested_s: float, duration: int, new_s: int
) -> Advice:
    share = len(cut) / len(seen.runs)
    evidence = (
        f"{len(cut):,} of its last {len(seen.runs):,} calls outlasted their reservation, of up to "
        f"{max(call.requested_s or 0 for call in cut):,} s. How long they needed is not known."
    )
    effect = (
        f"It would ask for {new_s:,} s. That rests on lower bounds, so it may still be too little and the "
        "runs after are an upper limit. Look again after some more calls."
    )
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
    most = math.floor(daily_s / seen.price / scale)
    paste, effect = (
        f"duration={most}",
        f"That is the most that lets them in, once. It reserves {most * scale:.0f} s",
    )
    if seen.plan.conditions.duration_kind == "auto":
        paste = f"time_limit={most - _LIMIT_TO_DURATION_S}"
        effect = "Until it has learnt, and for a new input, it asks for its default, which this lowers to "
        effect += f"{most * scale:.0f} s"
    longer = sum(held_s(call) > most * scale for call in seen.runs)
    effect += f", which {longer:,} of its last {len(seen.runs):,} calls outlasted." if seen.is_enough else "."
    effect += "" if seen.is_enough else " Whether its calls fit in that has not been measured yet."
    return Advice("lockout", seen.name, f"Its reservation locks out {who} visitors", evidence, paste, effect)
