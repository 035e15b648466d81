"""Decides whether the app is broken now, and why. The reasons hold no error text, so anyone may see them.

Only this process's calls count, because a restart may have fixed the problem.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from ..core import clock
from ..core.call import Call
from ..core.records import CallRecord
from ..devices.base import Reading
from ..history.rows import ended_at

VerdictWord = Literal["healthy", "degraded", "failing", "idle"]

RECENT_S = 900
_FAILING_STREAK = 5
_DEGRADED_COUNT = 3
_DEGRADED_SHARE = 0.1
_OVERDUE_S = 5
_RAM_SHARE = 0.9


class Verdict(NamedTuple):
    word: VerdictWord
    reason: str
    last_success_at: float | None


def verdict_for(
    records: Sequence[CallRecord],
    latest: Sequence[CallRecord],
    calls: Sequence[Call],
    slots: float,
    ram: Reading,
    now: float,
) -> Verdict:
    """Return the app's health.

    Args:
        records: The latest calls, newest first, without failures that the visitor caused.
        latest: The last finished call of any outcome, if there is one.
        calls: The calls that are running or waiting.
        slots: How many calls a device may run at once.
    """
    recent = list(itertools.takewhile(lambda record: ended_at(record) >= now - RECENT_S, records))
    overdue = [call for call in calls if _stuck_s(call) >= _OVERDUE_S]
    failing = list(_failing_reasons(records, overdue, slots))
    warnings = [
        *_overdue_warnings(overdue),
        *([] if failing else _fault_warnings(recent)),
        *_ram_warnings(ram),
    ]
    last_success_at = next((ended_at(record) for record in records if record.outcome == "ok"), None)
    if failing or warnings:
        return Verdict("failing" if failing else "degraded", " ".join(failing + warnings), last_success_at)
    if recent:
        good = sum(record.outcome == "ok" for record in recent)
        reason = f"{good:,} of the last {len(recent):,} calls succeeded."
        if len(recent) == 1:
            reason = (
                "The last call succeeded." if good else "The last call failed, which is not yet a pattern."
            )
        return Verdict("healthy", reason, last_success_at)
    if calls or any(ended_at(record) >= now - RECENT_S for record in latest):
        return Verdict("healthy", "Calls are coming in, and none has failed.", last_success_at)
    return Verdict(
        "idle",
        "No calls in the last 15 minutes." if latest else "No calls since the app started.",
        last_success_at,
    )


def _stuck_s(call: Call) -> float:
    """Return for how long a call has kept running since it was stopped, or 0."""
    stopped_at = call.status.failed_at or call.status.cancelled_at
    ran = call.display_state == "overdue" and call.status.started_at is not None
    return clock.now() - stopped_at if ran and stopped_at is not None else 0


def _failure_streak(records: Sequence[CallRecord]) -> list[CallRecord]:
    return list(itertools.takewhile(lambda record: record.outcome != "ok", records))


def _main_cause(faults: Sequence[CallRecord]) -> str:
    causes = collections.Counter((record.function, record.outcome) for record in faults)
    (function, outcome), count = causes.most_common(1)[0]
    share = "all" if count == len(faults) else f"{count:,} of them"
    return f"{share} in {function} ({outcome.replace('_', ' ')})"


def _failing_reasons(records: Sequence[CallRecord], overdue: list[Call], slots: float) -> Iterator[str]:
    """Yield why the app is failing. Only a success ends a streak of failures. Idle time does not."""
    if len(streak := _failure_streak(records)) >= _FAILING_STREAK:
        yield f"The last {len(streak):,} calls failed, {_main_cause(streak)}."
    held = collections.Counter(call.spec.device for call in overdue if call.status.stuck_at is None)
    if any(count >= slots for count in held.values()):
        yield "Every slot is held by a call that will not end."


def _fault_warnings(recent: list[CallRecord]) -> Iterator[str]:
    by_function = collections.defaultdict(list)
    for record in recent:
        by_function[record.function].append(record)
    streak = max(map(_failure_streak, by_function.values()), key=len, default=[])
    faults = [record for record in recent if record.outcome != "ok"]
    if len(streak) >= _DEGRADED_COUNT:
        yield f"{streak[0].function} has failed {len(streak):,} times in a row."
    elif len(faults) >= max(_DEGRADED_COUNT, _DEGRADED_SHARE * len(recent)):
        yield f"{len(faults):,} of the last {len(recent):,} calls failed, {_main_cause(faults)}."


def _overdue_warnings(overdue: list[Call]) -> Iterator[str]:
    if overdue:
        call = max(overdue, key=_stuck_s)
        yield f"{call.spec.name} was stopped {_stuck_s(call):,.0f} s ago, but has not ended."


def _ram_warnings(ram: Reading) -> Iterator[str]:
    if ram.total_mb and ram.used_mb is not None and ram.used_mb >= _RAM_SHARE * ram.total_mb:
        yield f"RAM is {100 * ram.used_mb / ram.total_mb:.0f} % full."
