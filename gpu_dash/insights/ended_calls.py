"""Keeps how this process's latest calls ended, for the verdict.

Each function and each kind of refusal has a buffer of its own, so that a flood of one kind of call cannot
push the others out. Adding a call takes no lock, because the garbage collector can end a call on any thread.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from ..core import quota
from ..core.records import CAUSED_BY_VISITOR, CallDetails, CallRecord, Outcome
from ..history.rows import call_count, ended_at

SMALLEST_QUOTA_S = min(quota.TIERS.values())
MAX_CALLS = 1000
_CALLS_PER_FUNCTION = 200
_MAX_FUNCTIONS = 200


class EndedCall(NamedTuple):
    number: int
    """A later call has a higher number."""
    function: str
    outcome: Outcome
    at: float
    """The Unix time at which the call ended."""
    calls: int
    """How many calls this stands for. It is more than 1 for a merged flood of `queue_full` refusals."""
    quota_s: int
    """The seconds of quota that the call asked ZeroGPU for, or 0."""
    visitor: str | None
    fell_back: bool
    """Whether the call ran its CPU fallback for any reason but that its visitor had used up the quota."""
    id: str


class FunctionCalls(NamedTuple):
    """One function's latest calls, newest first."""

    name: str
    counted: list[EndedCall]
    """The successes, and the failures that the visitor did not cause."""
    locked_out: list[EndedCall]
    """The calls that were refused for lack of quota, and had asked for more than a whole day's."""
    reservation_varies: bool
    """Whether the reservation depends on the arguments."""


class Snapshot(NamedTuple):
    """The latest calls that count in the verdict. Each list is newest first."""

    counted: list[EndedCall]
    """The successes, and the failures that the visitor did not cause."""
    not_counted: dict[Outcome, list[EndedCall]]
    """The other calls, by outcome."""
    functions: list[FunctionCalls]
    has_left_out: bool
    """Whether there were calls of a function that is left out of the verdict."""


class _FunctionBuffers:
    def __init__(self) -> None:
        self.counted: deque[EndedCall] = deque(maxlen=_CALLS_PER_FUNCTION)
        self.locked_out: deque[EndedCall] = deque(maxlen=_CALLS_PER_FUNCTION)
        self.reservation_varies = False


class EndedCalls:
    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._counted: deque[EndedCall] = deque(maxlen=MAX_CALLS)
        self._not_counted = {outcome: deque[EndedCall](maxlen=MAX_CALLS) for outcome in CAUSED_BY_VISITOR}
        self._functions: dict[str, _FunctionBuffers] = {}
        self._has_left_out = False

    def add(self, record: CallRecord, details: CallDetails, in_verdict: bool = True) -> None:
        if not in_verdict:
            self._has_left_out = True
            return
        name, outcome, fallback_reason = record.function, record.outcome, record.fallback_reason
        quota_s = record.requested_s * quota.price(record.size) if record.requested_s else 0
        is_too_long = quota_s > SMALLEST_QUOTA_S
        fell_back = fallback_reason is not None and (fallback_reason != "quota_exceeded" or is_too_long)
        number, calls = next(self._numbers), call_count(record)
        call = EndedCall(
            number, name, outcome, ended_at(record), calls, quota_s, record.visitor, fell_back, record.id
        )
        buffer = self._not_counted.get(outcome, self._counted)
        buffer.append(call)
        if buffer is self._counted:
            self._buffers_of(name).counted.append(call)
        elif outcome == "quota_exceeded" and is_too_long:
            buffers = self._buffers_of(name)
            buffers.reservation_varies = details.duration_kind in ("callable", "auto")
            buffers.locked_out.append(call)

    def forget_lockouts(self, name: str) -> None:
        """Forget that a function locked visitors out, because its reservation has been changed."""
        self._buffers_of(name).locked_out.clear()

    def snapshot(self, is_left_out: Callable[[str], bool]) -> Snapshot:
        """Return the calls so far, without those of functions that have been left out since they ran."""
        functions = self._functions.copy()
        counted = self._counted.copy()
        not_counted = {outcome: calls.copy() for outcome, calls in self._not_counted.items()}
        names = {call.function for call in itertools.chain(counted, *not_counted.values())}
        left_out = set(filter(is_left_out, names.union(functions)))

        def newest_first(calls: deque[EndedCall]) -> list[EndedCall]:
            return [call for call in reversed(calls) if call.function not in left_out]

        return Snapshot(
            newest_first(counted),
            {outcome: newest_first(calls) for outcome, calls in not_counted.items()},
            [
                FunctionCalls(
                    name, [*own.counted.copy()][::-1], [*own.locked_out.copy()][::-1], own.reservation_varies
                )
                for name, own in functions.items()
                if name not in left_out
            ],
            self._has_left_out or bool(left_out),
        )

    def _buffers_of(self, name: str) -> _FunctionBuffers:
        """Return a function's buffers. Past `_MAX_FUNCTIONS` names, they are new ones that are not kept."""
        if (buffers := self._functions.get(name)) is not None:
            return buffers
        if len(self._functions) >= _MAX_FUNCTIONS:
            return _FunctionBuffers()
        return self._functions.setdefault(name, _FunctionBuffers())
