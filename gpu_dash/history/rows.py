"""The kinds of row that the store and the archive hold. docs/history.md gives the formats."""

from __future__ import annotations

import collections
import dataclasses
import math
import operator
import typing
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ..core.clock import DAY_S
from ..core.records import CallDetails, CallRecord

SLOT_RETENTION_S: dict[int, float] = {5: 4 * 3600, 300: 4 * DAY_S, 10_800: math.inf, DAY_S: math.inf}
"""Maps the width of a time slot of memory readings, in seconds, to how long such slots are kept.

Each width divides the next, so a narrow slot is inside exactly one wide slot.
"""

RECORD_FIELDS = tuple(field.name for field in dataclasses.fields(CallRecord))
_record_values = operator.attrgetter(*RECORD_FIELDS)
_detail_values = operator.attrgetter(*(field.name for field in dataclasses.fields(CallDetails)))

CALL_TYPES = typing.get_type_hints(CallRecord) | typing.get_type_hints(CallDetails)
CALL_DEFAULTS = {
    field.name: None if field.default is dataclasses.MISSING else field.default
    for field in (*dataclasses.fields(CallRecord), *dataclasses.fields(CallDetails))
}
"""The value of each field of a stored call when none is given. It is `None` for a required field."""

if TYPE_CHECKING:  # A type checker cannot follow a named tuple that is made at run time.

    class _CallTuple(CallRecord, CallDetails, tuple[Any, ...]):
        _fields: ClassVar[tuple[str, ...]]

        def __new__(cls, **fields: Any) -> StoredCall: ...
        @classmethod
        def _make(cls, values: Iterable[Any]) -> StoredCall: ...
        def _replace(self, **fields: Any) -> StoredCall: ...

else:
    _CallTuple = collections.namedtuple("_CallTuple", CALL_DEFAULTS, defaults=CALL_DEFAULTS.values())


class StoredCall(_CallTuple):
    """One row of the `calls` table: a named tuple of the fields of CallRecord, then those of CallDetails.

    A row that is read from history can have an `outcome` or `source` that only a later gpu_dash version
    knows.
    """

    __slots__ = ()

    @classmethod
    def combine(cls, record: CallRecord, details: CallDetails) -> StoredCall:
        return cls._make(_record_values(record) + _detail_values(details))

    @classmethod
    def from_record(cls, record: CallRecord, time_limit: float = math.inf) -> StoredCall:
        """Return the row for a call that has no `CallDetails`, except perhaps a time limit."""
        details = CallDetails()
        details.time_limit_s = None if time_limit == math.inf else time_limit
        return cls.combine(record, details)

    @property
    def work_s(self) -> float:
        """Run time plus overhead, in seconds. A ZeroGPU reservation must cover this and any cold start."""
        return (self.run_s or 0) + (self.overhead_s or 0)


def held_s(call: StoredCall) -> float:
    """Return how long a call had its device: cold start, run and overhead. ZeroGPU charges for this time.

    The advice, the tab and the metrics all use this function, so that they agree.
    """
    return (call.startup_s or 0) + (call.run_s or 0) + (call.overhead_s or 0)


def call_count(call: CallRecord) -> int:
    """Return how many calls a record stands for. It is 1, except in a flood of refusals."""
    return 1 + (call.repeats or 0)


def whole_wait_s(call: CallRecord) -> float | None:
    """Return how long a call waited in Gradio's queue and then for its device, if either was measured."""
    return None if call.queue_s is None and call.wait_s is None else (call.queue_s or 0) + (call.wait_s or 0)


def ended_at(call: CallRecord) -> float:
    """Return the Unix time at which the call's function ended, or at which the call stopped waiting."""
    return call.started_at + (call.wait_s or 0) + (call.startup_s or 0) + (call.run_s or 0)


class Sample(NamedTuple):
    """One reading of a device's memory."""

    at: float
    device: str
    used_mb: float | None
    reserved_mb: float


class MemoryPeak(NamedTuple):
    """The highest memory readings of a device in one time slot: a row of the `levels` table.

    Two peaks of the same slot and device are merged by taking the higher values.
    """

    width: int
    at: int
    device: str
    used_mb: float | None
    reserved_mb: float

    def is_kept(self, now: float) -> bool:
        return self.at + self.width >= now - SLOT_RETENTION_S[self.width]


class Batch(NamedTuple):
    """Rows that are written or read together."""

    calls: Sequence[StoredCall] = ()
    peaks: Sequence[MemoryPeak] = ()
    starts: Sequence[float] = ()
    """The times at which the app was started."""


def peaks_from(samples: Sequence[Sample]) -> list[MemoryPeak]:
    """Return one `MemoryPeak` for each sample and each slot width."""
    return [
        MemoryPeak(width, int(sample.at // width) * width, sample.device, sample.used_mb, sample.reserved_mb)
        for sample in samples
        for width in SLOT_RETENTION_S
    ]
