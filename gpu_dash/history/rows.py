"""What history is made of, in the store and in the archive alike. docs/history.md gives the formats."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..core.call_state import Conditions
from ..core.records import CallRecord, Outcome

DAY_S = 86_400

KEPT_S: dict[int, float] = {5: 4 * 3600, 300: 4 * DAY_S, 10_800: math.inf, DAY_S: math.inf}
"""Calls and samples are summed up in slots of each of these widths. The narrow ones are soon dropped."""

RECORD_FIELDS = tuple(field.name for field in dataclasses.fields(CallRecord))
_record_values = operator.attrgetter(*RECORD_FIELDS)


class StoredCall(NamedTuple):
    """A CallRecord's fields, the limits that the call had, its Conditions, and what its Status knew."""

    id: str
    function: str
    outcome: Outcome
    priority: str
    device: str | None
    size: str | None
    started_at: float
    wait_s: float | None
    startup_s: float | None
    run_s: float | None
    first_output_s: float | None
    cold: bool | None
    requested_s: int | None
    peak_memory_mb: float | None
    memory_shared: bool
    fallback_reason: Outcome | None
    source: str
    error_type: str | None
    error: str | None
    traceback: str | None
    time_limit_s: float | None
    memory_limit_mb: float | None
    setup: str | None = None
    duration_kind: str | None = None
    duration_scale: float | None = None
    queue_size: int | None = None
    figures: str | None = None
    predicted_s: float | None = None
    loaded_mb: float | None = None
    total_mb: float | None = None
    kept_mb: float | None = None
    overhead_s: float | None = None
    """The part of a reservation that went on neither start nor run: passing arguments and the result."""

    @property
    def work_s(self) -> float:
        """What a reservation has to cover, besides a cold start."""
        return (self.run_s or 0) + (self.overhead_s or 0)

    @property
    def conditions(self) -> Conditions:
        return Conditions._make(getattr(self, name) for name in Conditions._fields)

    @classmethod
    def from_record(
        cls, record: CallRecord, time_limit: float = math.inf, memory_mb: float | None = None, *more: Any
    ) -> StoredCall:
        return cls(*_record_values(record), None if time_limit == math.inf else time_limit, memory_mb, *more)  # type: ignore[call-arg]


def held_s(call: CallRecord | StoredCall) -> float:
    """How long it had its device."""
    return (call.startup_s or 0) + (call.run_s or 0)


def ended_at(call: CallRecord | StoredCall) -> float:
    return call.started_at + (call.wait_s or 0) + held_s(call)


class Sample(NamedTuple):
    at: float
    device: str
    used_mb: float | None
    reserved_mb: float


class Level(NamedTuple):
    """The highest samples of a device in one slot. Two for the same slot merge by taking the higher."""

    width: int
    at: int
    device: str
    used_mb: float | None
    reserved_mb: float

    def is_kept(self, now: float) -> bool:
        return self.at + self.width >= now - KEPT_S[self.width]


class Batch(NamedTuple):
    calls: Sequence[StoredCall] = ()
    levels: Sequence[Level] = ()
    starts: Sequence[float] = ()
    """The times at which the app was started."""


def slots(at: float, now: float) -> list[tuple[int, int]]:
    """The width and beginning of each slot that holds this time and is still kept."""
    return [(width, int(at // width) * width) for width, kept_s in KEPT_S.items() if at >= now - kept_s]


def levels_of(samples: Sequence[Sample]) -> list[Level]:
    return [Level._make(slot + sample[1:]) for sample in samples for slot in slots(sample.at, sample.at)]
