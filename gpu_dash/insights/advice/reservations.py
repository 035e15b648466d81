"""Advice on `duration`: too long, so long that it locks visitors out, or so short that calls are stopped."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence

from ...core import quota
from ...durations import bounds
from ...history import StoredCall
from ...history.rows import held_s
from .evidence import Usage, changes
from .items import TIER_NAMES, Advice

_MAX_CUT_SHARE = 0.01
_CUTS_THAT_SUFFICE = 10
"""Advise after this many calls are cut short, even with no other history."""
_MIN_GAIN = 1.1
"""Advise a shorter duration only if it multiplies a visitor's runs by at least this much."""
_MIN_RESERVATION_S = 6
"""The shortest reservation to advise.

A shorter one would give visitors almost no more runs. It is also risky: unlike `duration="auto"`, a fixed
duration does not grow after a call is cut short.
"""
_WIDE_RATIO = 2
_WIDE_GAP_S = 3
"""Times vary widely if slow calls take twice as long as quick ones, and this much longer than the mean."""
_LOCKED_SHARE = 0.05
_LIMIT_TO_DURATION_S = 10


def advise(usage: Usage) -> Iterator[Advice]:
    scale, requests = usage.plan.duration_scale, usage.requests_s()
    if scale is None or not requests:
        return
    kind, requested_s = usage.plan.duration_kind, statistics.fmean(requests)
    is_constant = kind in ("default", "fixed")
    comparable = usage.runs if is_constant else [call for call in usage.runs if call.duration_kind == kind]
    cut = _cut_short_calls(comparable, requested_s if is_constant else 0)
    if cut and (usage.has_enough_runs or len(cut) >= _CUTS_THAT_SUFFICE):
        yield _too_short(
            usage, cut, requested_s, _longer_duration(usage.runs, cut, scale, usage.time_limit_s)
        )
        return
    duration = None
    if kind != "auto" and not cut:
        duration = better_duration(usage.runs, requested_s, scale, usage.time_limit_s, usage.price)
    locked = _lockout(usage, requests, scale)
    if duration is None:
        yield from filter(None, [locked])
        return
    advice = _too_long(usage, requested_s, duration, round(duration * scale))
    if locked is not None:
        evidence = f"{locked.evidence} {advice.evidence}"
        advice = advice._replace(kind=locked.kind, title=locked.title, evidence=evidence)
    yield advice


def _need_s(runs: Sequence[StoredCall], time_limit_s: float | None) -> float:
    usual_s = statistics.median([call.work_s for call in runs if call.outcome == "ok"] or [0])
    return max(
        _MIN_RESERVATION_S, bounds.calibrate(runs, [usual_s] * len(runs)).reservation_s(usual_s, time_limit_s)
    )


def _longer_duration(
    runs: Sequence[StoredCall], cut: list[StoredCall], scale: float, time_limit_s: float | None
) -> int:
    got_s = max(call.requested_s or 0 for call in cut)
    return quota.duration_for(
        max(got_s + 1, min(_need_s(runs, time_limit_s), 4 * got_s + _MIN_RESERVATION_S)), scale
    )


def better_duration(
    runs: Sequence[StoredCall], requested_s: float, scale: float, time_limit_s: float | None, price: int = 1
) -> int | None:
    """Return a better fixed `duration` for a function that reserves `requested_s`, or None for no change."""
    if cut := _cut_short_calls(runs, requested_s):
        return _longer_duration(runs, cut, scale, time_limit_s)
    if sum(call.outcome == "ok" for call in runs) < bounds.MIN_CALLS:
        return None
    duration = quota.duration_for(_need_s(runs, time_limit_s), scale)
    held = [price * held_s(call) for call in runs]
    for daily_s in quota.TIERS.values():  # Decide by the smallest quota that the new duration fits in.
        before, after = (quota.runs_a_day(daily_s, price * s, held) for s in (requested_s, duration * scale))
        if after:
            return duration if after >= _MIN_GAIN * before else None
    return None


def _cut_short_calls(runs: Sequence[StoredCall], requested_s: float) -> list[StoredCall]:
    """Return the calls that ran out of a reservation of `requested_s` or more, or [] if there are few."""
    under = [call for call in runs if (call.requested_s or 0) >= requested_s]
    cut = [call for call in bounds.cut_by_reservation(runs) if (call.requested_s or 0) >= requested_s]
    return cut if len(cut) >= 2 and len(cut) > _MAX_CUT_SHARE * len(under) else []


def _run_times_vary(runs: Sequence[StoredCall]) -> bool:
    """Return whether the slow calls, which set the reservation, work far longer than other calls do.

    The reservation itself does not show this, since it also covers a cold start and has a minimum. Like the
    reservation, this ignores the few slowest calls, such as a first call that compiles.
    """
    times = sorted(call.work_s for call in runs if call.outcome == "ok")
    quick_s, slow_s = times[len(times) // 10], times[-1 - max(1, int(bounds.RISK * len(times)))]
    return slow_s > _WIDE_RATIO * quick_s and slow_s > statistics.fmean(times) + _WIDE_GAP_S


def _too_long(usage: Usage, requested_s: float, duration: int, new_s: int) -> Advice:
    held = [held_s(call) for call in usage.runs if call.outcome == "ok"]
    evidence = (
        f"It asks for {requested_s:,.0f} s, but its last {len(held):,} completed calls held the GPU for "
        f"{statistics.fmean(held):.1f} s on average and {max(held):.1f} s at most."
    )
    effect = f"It would ask for {new_s:,} s, and under 1 % of calls would be cut short."
    if new_s * usage.price > quota.TIERS["anonymous"]:
        effect += " That is still more than an anonymous visitor has: only quicker work would let them in."
    if _run_times_vary(usage.runs):
        effect += ' Times vary widely: if the arguments explain that, duration="auto" asks for less still.'
    runs = changes(usage.runs_a_day(requested_s), usage.runs_a_day(new_s))
    title = "A shorter reservation gives visitors more runs"
    return Advice("duration", usage.name, title, evidence, f"duration={duration}", effect, runs_a_day=runs)


def _too_short(usage: Usage, cut: list[StoredCall], requested_s: float, duration: int) -> Advice:
    new_s = round(duration * (usage.plan.duration_scale or 1))
    share = len(cut) / len(usage.runs)
    evidence = (
        f"{len(cut):,} of its last {len(usage.runs):,} calls outlasted their reservation, of up to "
        f"{max(call.requested_s or 0 for call in cut):,} s. How long they needed is not known."
    )
    effect = (
        f"It would ask for {new_s:,} s. That may still be too little, because the true times are not known. "
        "So the new runs a day are an upper limit. Look again after some more calls."
    )
    if new_s * usage.price > quota.TIERS["anonymous"]:
        effect += " It is more than an anonymous visitor has."
    before = {tier: runs * (1 - share) for tier, runs in usage.runs_a_day(requested_s).items()}
    runs = changes(before, usage.runs_a_day(new_s))
    title = "Its reservation cuts calls short"
    return Advice("cut_short", usage.name, title, evidence, f"duration={duration}", effect, runs_a_day=runs)


def _lockout(usage: Usage, requests: list[int], scale: float) -> Advice | None:
    """Warn if a reservation exceeds the daily quota of anonymous, free or PRO visitors.

    For a fixed duration, this works before any call has been made.
    """
    is_constant = requests == [usage.plan.requested_s]
    if not is_constant and len(requests) < bounds.MIN_CALLS:
        return None
    over = {tier: [s for s in requests if s * usage.price > daily_s] for tier, daily_s in quota.TIERS.items()}
    locked = [tier for tier in over if len(over[tier]) > _LOCKED_SHARE * len(requests)]
    if not locked:
        return None
    lowest, daily_s = locked[0], quota.TIERS[locked[0]]
    who = " and ".join(filter(None, [", ".join(TIER_NAMES[t] for t in locked[:-1]), TIER_NAMES[locked[-1]]]))
    cost = f"{max(requests) * usage.price:,} s of quota"
    evidence = f"Each call asks for {cost}"
    if not is_constant:
        evidence = f"{len(over[lowest])} of its last {len(requests)} calls asked for too much, up to {cost}"
    evidence += f", and an anonymous visitor has {daily_s} s a day."
    title = f"Its reservation locks out {who} visitors"
    return Advice(
        "lockout",
        usage.name,
        title,
        evidence,
        *_lockout_fix(usage, math.floor(daily_s / usage.price / scale), scale),
    )


def _lockout_fix(usage: Usage, max_duration: int, scale: float) -> tuple[str | None, str]:
    """Return a line to paste that limits the duration, and its effect.

    The line is `None` if that limit would stop too many calls.
    """
    finished = [call for call in usage.runs if call.outcome in ("ok", *bounds.CUT_SHORT)]
    if usage.plan.duration_kind == "auto":
        limit_s = max_duration - _LIMIT_TO_DURATION_S
        paste, longer = f"time_limit={limit_s}", sum((call.run_s or 0) > limit_s for call in finished)
        effect = (
            f"Its default, for while it learns and for new inputs, would be {max_duration * scale:.0f} s."
        )
    else:
        paste = f"duration={max_duration}"
        longer = sum(held_s(call) > max_duration * scale for call in finished)
        effect = f"It would reserve {max_duration * scale:.0f} s, the most that lets them in, once."
    if longer > _MAX_CUT_SHARE * len(finished):
        stopped = f"{longer:,} of its last {len(finished):,} calls"
        return None, f"Only quicker work would let them in: {paste} would have stopped {stopped}."
    return paste, effect + (
        "" if usage.has_enough_runs else " Whether its calls fit in that has not been measured yet."
    )
