"""The verdict: is the app broken now, and why. Its reasons quote no error, so any viewer may read them.

Only this process's calls are judged, since a restart may have been the cure.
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

Word = Literal["healthy", "degraded", "failing", "idle"]

LATELY_S = 900
_FAILING_STREAK = 5
_DEGRADED_COUNT = 3
_DEGRADED_SHARE = 0.1
_OVERDUE_S = 5
_RAM_SHARE = 0.9


class Verdict(NamedTuple):
    word: Word
    reason: str
    last_success_at: float | None


def judge(
    judged: Sequence[CallRecord],
    latest: Sequence[CallRecord],
    calls: Sequence[Call],
    slots: float,
    ram: Reading,
    now: float,
) -> Verdict:
    """Records come newest first. `judged` has successes and faults; `latest`, the last call of any kind."""
    lately = list(itertools.takewhile(lambda record: ended_at(record) >= now - LATELY_S, judged))
    overdue = [call for call in calls if _stuck_s(call) >= _OVERDUE_S]
    failing = list(_failing(judged, overdue, slots))
    worries = [*_overdue(overdue), *([] if failing else _faults(lately)), *_ram(ram)]
    last_success_at = next((ended_at(record) for record in judged if record.outcome == "ok"), None)
    if failing or worries:
        return Verdict("failing" if failing else "degraded", " ".join(failing + worries), last_success_at)
    if lately:
        good = sum(record.outcome == "ok" for record in lately)
        reason = f"{good:,} of the last {len(lately):,} calls succeeded."
        if len(lately) == 1:
            reason = (
                "The last call succeeded." if good else "The last call failed, which is not yet a pattern."
            )
        return Verdict("healthy", reason, last_success_at)
    if calls or any(ended_at(record) >= now - LATELY_S for record in latest):
        return Verdict("healthy", "Calls are coming in, and none has failed.", last_success_at)
    return Verdict(
        "idle",
        "No calls in the last 15 minutes." if latest else "No calls since the app started.",
        last_success_at,
    )


def _stuck_s(call: Call) -> float:
    stopped_at = call.status.failed_at or call.status.cancelled_at
    ran = call.display_state == "overdue" and call.status.started_at is not None
    return clock.now() - stopped_at if ran and stopped_at is not None else 0


def _streak(records: Sequence[CallRecord]) -> list[CallRecord]:
    return list(itertools.takewhile(lambda record: record.outcome != "ok", records))


def _mostly(faults: Sequence[CallRecord]) -> str:
    causes = collections.Counter((record.function, record.outcome) for record in faults)
    (function, outcome), count = causes.most_common(1)[0]
    share = "all" if count == len(faults) else f"{count:,} of them"
    return f"{share} in {function} ({outcome.replace('_', ' ')})"


def _failing(judged: Sequence[CallRecord], overdue: list[Call], slots: float) -> Iterator[str]:
    """A streak lasts until a success, however long that takes: silence is no recovery."""
    if len(streak := _streak(judged)) >= _FAILING_STREAK:
        yield f"The last {len(streak):,} calls failed, {_mostly(streak)}."
    held = collections.Counter(call.spec.device for call in overdue if call.status.stuck_at is None)
    if any(count >= slots for count in held.values()):
        yield "Every slot is held by a call that will not end."


def _faults(lately: list[CallRecord]) -> Iterator[str]:
    by_function = collections.defaultdict(list)
    for record in lately:
        by_function[record.function].append(record)
    streak = max(map(_streak, by_function.values()), key=len, default=[])
    faults = [record for record in lately if record.outcome != "ok"]
    if len(streak) >= _DEGRADED_COUNT:
        yield f"{streak[0].function} has failed {len(streak):,} times in a row."
    elif len(faults) >= max(_DEGRADED_COUNT, _DEGRADED_SHARE * len(lately)):
        yield f"{len(faults):,} of the last {len(lately):,} calls failed, {_mostly(faults)}."


def _overdue(overdue: list[Call]) -> Iterator[str]:
    if overdue:
        call = max(overdue, key=_stuck_s)
        yield f"{call.spec.name} was stopped {_stuck_s(call):,.0f} s ago, but has not ended."


def _ram(ram: Reading) -> Iterator[str]:
    if ram.total_mb and ram.used_mb is not None and ram.used_mb >= _RAM_SHARE * ram.total_mb:
        yield f"RAM is {100 * ram.used_mb / ram.total_mb:.0f} % full."
