"""Decides whether the app is broken now, and why. The reasons hold no error text, so anyone may see them.

Only this process's calls count, because a restart may have fixed the problem.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from ..core import clock
from ..core.call import Call
from ..core.records import Outcome
from ..devices.base import Reading
from . import function_health
from .ended_calls import MAX_CALLS, EndedCall, Snapshot
from .function_health import FAILING_STREAK, Finding, are_many, ended_since, failure_streak, last_calls

VerdictWord = Literal["healthy", "degraded", "failing", "idle"]

RECENT_S = 900
_RECENTLY = "in the last 15 minutes"
_OVERDUE_S = 5
_RAM_SHARE = 0.9
_MAX_REASONS = 4
_WORST_FIRST = ("failing", "degraded", "healthy")
_ENDINGS: dict[Outcome, str] = {
    "quota_exceeded": "refused for lack of quota",
    "queue_full": "turned away by Gradio's full queue",
    "rejected": "rejected by check",
    "cancelled": "cancelled",
}


class Verdict(NamedTuple):
    word: VerdictWord
    reason: str
    last_success_at: float | None
    functions: tuple[str, ...] = ()
    """The functions that are failing, each by its own calls."""


class State(NamedTuple):
    """All that the verdict and the alerts are decided from. The first five fields are as in `verdict_for`."""

    ended: Snapshot
    calls: Sequence[Call]
    slots: float
    ram: Reading
    now: float
    watched: Collection[str]
    """The functions that count in the verdict, whether or not they have been called."""

    def verdict(self) -> Verdict:
        return verdict_for(self.ended, self.calls, self.slots, self.ram, self.now)


def verdict_for(ended: Snapshot, calls: Sequence[Call], slots: float, ram: Reading, now: float) -> Verdict:
    """Return the app's health.

    Args:
        ended: The latest calls that have ended.
        calls: The calls that are running or waiting.
        slots: How many calls a device may run at once.
    """
    since = now - RECENT_S
    recent = ended_since(ended.counted, since)
    others = {outcome: ended_since(found, since) for outcome, found in ended.not_counted.items()}
    findings = _call_findings(ended, recent, since)
    if any(call.outcome == "ok" for call in recent):
        findings += _queue_findings(recent, others["queue_full"])
    elif all(finding.word == "healthy" for finding in findings):
        findings += _findings_without_success(recent, others)
    findings += [*_overdue_findings(calls, slots), *_ram_findings(ram)]
    findings.sort(key=lambda finding: _WORST_FIRST.index(finding.word))

    everything = [ended.counted, *(function.counted for function in ended.functions)]
    successes = (next((call.at for call in found if call.outcome == "ok"), None) for found in everything)
    last_success_at = max(filter(None, successes), default=None)
    if findings:
        failing = tuple(name for finding in findings for name in finding.functions)
        return Verdict(findings[0].word, _join(findings), last_success_at, failing)
    if recent:
        good = sum(call.outcome == "ok" for call in recent)
        share = "The last call" if len(recent) == 1 else f"{good:,} of the last {len(recent):,} calls"
        return Verdict("healthy", f"{share} succeeded{_left_out_note(ended)}.", last_success_at)
    if any(call.spec.in_verdict and not call.has_result for call in calls):
        return Verdict("healthy", "A call is in progress.", last_success_at)
    return Verdict("idle", _idle_reason(ended, others), last_success_at)


def _join(findings: Sequence[Finding]) -> str:
    """Return the worst findings' reasons. Good news about one function is left out beside bad news."""
    reasons = [finding.reason for finding in findings if finding.word != "healthy"]
    if not reasons:
        return " ".join(finding.reason for finding in findings[:_MAX_REASONS])
    more = len(reasons) - _MAX_REASONS
    return " ".join(reasons[:_MAX_REASONS]) + (f" More problems: {more:,}." if more > 0 else "")


def _call_findings(ended: Snapshot, recent: Sequence[EndedCall], since: float) -> list[Finding]:
    """Judge each function, and then the failures that show a pattern only across functions."""
    by_function = {own.name: list(function_health.judge(own, since)) for own in ended.functions}
    overall = []
    # Only a success ends a streak of failures. Idle time does not.
    if len(streak := failure_streak(ended.counted)) >= FAILING_STREAK:
        covered = [finding for call in streak for finding in by_function.pop(call.function, ())]
        reason = f"The last {len(streak):,} calls failed, {_main_cause(streak)}."
        overall.append(Finding("failing", reason, tuple(name for each in covered for name in each.functions)))
    else:
        faults = [call for call in recent if call.outcome != "ok" and not by_function.get(call.function)]
        if are_many(len(faults), len(recent)):
            share = f"{len(faults):,} of the last {len(recent):,} calls"
            overall.append(Finding("degraded", f"{share} failed, {_main_cause(faults)}."))
    return overall + [finding for findings in by_function.values() for finding in findings]


def _main_cause(faults: Sequence[EndedCall]) -> str:
    causes = collections.Counter((call.function, call.outcome) for call in faults)
    (function, outcome), count = causes.most_common(1)[0]
    share = "" if len(faults) == 1 else "all " if count == len(faults) else f"{count:,} of them "
    return f"{share}in {function} ({outcome.replace('_', ' ')})"


def _count(calls: Iterable[EndedCall]) -> int:
    return sum(call.calls for call in calls)


def _count_text(calls: Sequence[EndedCall]) -> str:
    """Return the number of calls, and say so if older ones have left the buffer."""
    return f"{_count(calls):,}{' or more' if len(calls) == MAX_CALLS else ''}"


def _queue_findings(recent: Sequence[EndedCall], refusals: Sequence[EndedCall]) -> Iterator[Finding]:
    # If older calls have left the buffer, the refusals of that time must not be compared with the rest.
    first = recent[-1].number if len(recent) == MAX_CALLS else -1
    refused = _count(call for call in refusals if call.number > first)
    if are_many(refused, refused + len(recent)):
        reason = f"{_count_text(refusals)} requests were {_ENDINGS['queue_full']} {_RECENTLY}."
        yield Finding("degraded", reason)


def _findings_without_success(
    faults: Sequence[EndedCall], others: dict[Outcome, list[EndedCall]]
) -> Iterator[Finding]:
    """Judge an app in which no recent call succeeded. A few rejected or cancelled calls say nothing."""
    was_refused = others["quota_exceeded"] or others["queue_full"]
    if faults or was_refused or sum(map(_count, others.values())) >= FAILING_STREAK:
        failed = [f"{len(faults):,} failed, {_main_cause(faults)}"] if faults else []
        yield Finding("degraded", _no_success_reason([*failed, *_endings(others)]))


def _endings(others: dict[Outcome, list[EndedCall]]) -> Iterator[str]:
    for outcome, ending in _ENDINGS.items():
        if count := _count(others[outcome]):
            yield f"{_count_text(others[outcome])} {'was' if count == 1 else 'were'} {ending}"


def _no_success_reason(endings: Iterable[str]) -> str:
    return f"No call has succeeded {_RECENTLY}: {'; '.join(endings)}."


def _idle_reason(ended: Snapshot, others: dict[Outcome, list[EndedCall]]) -> str:
    if any(others.values()):
        return _no_success_reason(_endings(others))
    period = _RECENTLY if ended.counted or any(ended.not_counted.values()) else "since the app started"
    failed = len(failure_streak(ended.counted))
    return f"No calls {period}{_left_out_note(ended)}." + (
        f" The {last_calls(failed)} before that failed." if failed else ""
    )


def _left_out_note(ended: Snapshot) -> str:
    return ", not counting the functions that are left out of the verdict" if ended.has_left_out else ""


def _stuck_s(call: Call) -> float:
    """Return for how long a call has kept running since it was stopped, or 0."""
    stopped_at = call.status.failed_at or call.status.cancelled_at
    ran = call.display_state == "overdue" and call.status.started_at is not None
    return clock.now() - stopped_at if ran and stopped_at is not None else 0


def _overdue_findings(calls: Sequence[Call], slots: float) -> Iterator[Finding]:
    overdue = [call for call in calls if _stuck_s(call) >= _OVERDUE_S]
    # A function that is left out of the verdict counts here, since its calls block every other function.
    held = collections.Counter(call.spec.device for call in overdue if call.status.stuck_at is None)
    if any(count >= slots for count in held.values()):
        yield Finding("failing", "Every slot is held by a call that will not end.")
    if (call := max((c for c in overdue if c.spec.in_verdict), key=_stuck_s, default=None)) is not None:
        yield Finding(
            "degraded", f"{call.spec.name} was stopped {_stuck_s(call):,.0f} s ago, but has not ended."
        )


def _ram_findings(ram: Reading) -> Iterator[Finding]:
    if ram.total_mb and ram.used_mb is not None and ram.used_mb >= _RAM_SHARE * ram.total_mb:
        yield Finding("degraded", f"RAM is {100 * ram.used_mb / ram.total_mb:.0f} % full.")
