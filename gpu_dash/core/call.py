"""One call in flight: the meeting point of its caller, its runner and whoever may stop it."""

from __future__ import annotations

import itertools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from . import environment, failures
from .call_state import CallSpec, Conditions, Status
from .failures import Failure
from .mailbox import Mailbox
from .records import CallRecord, Outcome, Source

log = logging.getLogger("gpu_dash")

_RELEASE_WAIT_S = {"time_limit": 0.01, "cancelled": 0.02, "memory_limit": 0.5}
"""How long a stopped call's caller lingers, so that its next call usually finds the slot and memory free."""
_POLL_S = 0.001
_ALL_GRACE_S = 1.0


def restart_ids() -> None:
    """They count up from a random start: unique across processes, and cheap to make and to index."""
    global _ids
    _ids = itertools.count(int.from_bytes(os.urandom(8), "big") >> 1)


_ids: Iterator[int]
restart_ids()


class Item(NamedTuple):
    value: Any


_ROUSE = Item(None)
_NO_CONDITIONS = Conditions()


class CallResult(NamedTuple):
    failure: Failure | None = None
    value: Any = None
    error: BaseException | None = None
    """The function's or the platform's exception, which the caller gets unchanged."""


class Call:
    """A call is *settled* when its outcome is known, and *released* when its work has really ended.

    A thread that will not stop is settled long before it is released. Settling takes no blocking lock,
    since the garbage collector can close a stream on any thread, at any point.
    """

    def __init__(
        self, spec: CallSpec, source: Source, keep: Callable[[CallRecord, CallSpec, Any], None]
    ) -> None:
        self.id = f"{next(_ids):016x}"
        self.spec = spec
        self.source = source
        self.started_at = time.time()
        self.made_at = time.monotonic()
        self.status = Status()
        self.admitted = False
        self.size: str | None = None
        self.requested_s: int | None = None
        self.conditions = _NO_CONDITIONS
        self.on_record: Callable[[CallRecord], None] | None = None
        self.on_release: Callable[[], object] | None = None
        self.place: Callable[[], None] | None = None
        """Has a GPU chosen for it, if any will do."""
        self.failed_devices: tuple[str, ...] = ()
        """GPUs on which it was placed, and could not allocate."""
        self.in_worker = False
        self.instead: Callable[[], None] | None = None
        """Starts the work on the CPU, if that is what should happen when no GPU can be had."""
        self.fallback_reason: Outcome | None = None
        self.record: CallRecord | None = None
        self.released = False
        self.resume: Mailbox[None] = Mailbox()
        """Lets a stream that is parked at a `yield` take its next step, or notice that it is stopped."""
        self._inbox: Mailbox[Item | None] = Mailbox()
        self._result = CallResult()
        self._first_output_at: float | None = None
        self.granted_at: float | None = None
        self._unsettled = threading.Lock()
        self._keep = keep

    @property
    def settled(self) -> bool:
        return self._unsettled.locked()

    @property
    def state(self) -> str:
        if self.settled:
            return "overdue"
        if not self.admitted:
            return "waiting"
        return "starting" if self.status.started_at is None else "running"

    def use_status(self, status: Status, in_worker: bool) -> None:
        self.status, self.in_worker = status, in_worker
        if self.settled:  # Its stop was written to the old one.
            status.cancelled_at = time.monotonic()

    def start_over(self) -> None:
        """The call was refused before it ran, and is to be submitted again."""
        self.admitted, self.size = False, None
        self.use_status(Status(), in_worker=False)
        self.released = False

    def note_grant(self) -> None:
        """ZeroGPU's reservation has begun."""
        self.granted_at = time.monotonic()

    def emit(self, value: Any) -> None:
        self._first_output_at = self._first_output_at or time.monotonic()
        self._inbox.put(Item(value))

    def rouse(self) -> None:
        """The end is near. A thread takes about as long to wake as the book-keeping that is left."""
        self._inbox.put(_ROUSE)

    def settle(self, result: CallResult) -> bool:
        """Make the call's one record and wake its caller. The first ending wins."""
        if not self._unsettled.acquire(blocking=False):
            return False
        self.record = self._record(result.failure)
        self.instead = self.place = None
        if result.failure is not None and not self.status.stopping:
            self.status.cancelled_at = time.monotonic()
        try:
            self._keep(self.record, self.spec, self._more(self.record))
            if self.on_record is not None:
                self.on_record(self.record)
        except Exception:
            log.exception("A call of %s could not be recorded in full.", self.spec.name)
        self._result = result
        self._inbox.put(None)
        self.resume.put(None)
        return True

    def fail(self, failure: Failure) -> bool:
        return self.settle(CallResult(failure))

    def refuse(self, result: CallResult) -> None:
        """There is no room or no GPU: fall back once if the call can, or else end it."""
        instead, self.instead = self.instead, None
        if instead is None or result.failure is None or self.settled:
            self.released = True
            self.settle(result)
        else:
            self.fallback_reason = result.failure.outcome
            instead()

    def cancel(self, why: str) -> bool:
        return not self.settled and self.fail(failures.cancelled(self.spec.name, why))

    def stop_at_once(self, failure: Failure) -> bool:
        """Stop it as if its time to clean up had already run out."""
        if stopped := self.fail(failure):
            self.status.cancelled_at = time.monotonic() - _ALL_GRACE_S
        return stopped

    def receive(self) -> Item | None:
        """Wait for the next item, or `None` once the call is settled and `conclude` is due."""
        while (item := self._inbox.get()) is not None:
            if self._is_due(item):
                return item
        return None

    async def await_item(self) -> Item | None:
        """`receive`, for a coroutine. It does the lingering too, which must not block a loop."""
        import asyncio

        await self._inbox.arrival()
        while (item := self._inbox.get()) is not None:
            if self._is_due(item):
                return item
            await self._inbox.arrival()
        until = time.monotonic() + self._linger_s()
        while not self.released and time.monotonic() < until:
            await asyncio.sleep(_POLL_S)
        return None

    def wait_for_release(self, until: float) -> None:
        """It polls, as it is rare and an Event would add to the cost of every call."""
        while not self.released and time.monotonic() < until:
            time.sleep(_POLL_S)

    def _is_due(self, item: Item) -> bool:
        """A slow caller is not made to read the backlog of a stream that was stopped."""
        stopped = self.record is not None and self.record.outcome in ("time_limit", "cancelled")
        return item is not _ROUSE and not stopped

    def _linger_s(self) -> float:
        return 0 if self.record is None else _RELEASE_WAIT_S.get(self.record.outcome, 0)

    def conclude(self, linger: bool = True) -> Any:
        """Return or raise what the caller is due."""
        (failure, value, error), self._result = self._result, CallResult()
        if failure is not None and failure.toast is not None:
            self.wait_for_release(time.monotonic() + (self._linger_s() if linger else 0))
            error = failure.as_error()
            if failure.outcome != "cancelled":
                log.warning("%s", failure.message)
        if error is None:
            return value
        try:
            raise error
        finally:
            del error  # This frame is in its traceback, and a cycle would keep the call's tensors alive.

    def _more(self, record: CallRecord) -> tuple[object, ...]:
        """What is stored of the call after its record and its limits."""
        status, overhead_s = self.status, None
        if self.granted_at is not None and record.run_s is not None and self.fallback_reason is None:
            overhead_s = max(0, time.monotonic() - self.granted_at - (record.startup_s or 0) - record.run_s)
        # Advice would take a local card's size for that of ZeroGPU's.
        total_mb = status.total_mb if status.total_mb is None or not environment.is_emulated() else None
        return *self.conditions, status.loaded_mb, total_mb, status.kept_mb, overhead_s

    def _record(self, failure: Failure | None) -> CallRecord:
        now, status, spec = time.monotonic(), self.status, self.spec
        started, forked = status.started_at, status.forked_at
        startup_s = None
        if self.in_worker and started is not None:
            startup_s = 0.0 if forked is None else started - forked
        first_output_at = self._first_output_at or (now if failure is None else None)
        record = object.__new__(CallRecord)  # A frozen class's own constructor is several times as slow.
        vars(record).update(
            id=self.id,
            function=spec.name,
            outcome="ok" if failure is None else failure.outcome,
            priority=spec.priority,
            device=spec.device if self.admitted else None,
            size=self.size,
            started_at=self.started_at,
            wait_s=max(0.0, (forked or started or now) - self.made_at),
            startup_s=startup_s,
            run_s=None if started is None else (status.ended_at or now) - started,
            first_output_s=None if first_output_at is None else first_output_at - self.made_at,
            cold=None if startup_s is None else forked is not None,
            requested_s=self.requested_s,
            peak_memory_mb=status.peak_mb,
            memory_shared=bool(status.shared),
            fallback_reason=self.fallback_reason,
            source=self.source,
            error_type=None if failure is None else failure.error_type,
            error=None if failure is None else failure.message,
            traceback=None if failure is None else failure.traceback,
        )
        return record
