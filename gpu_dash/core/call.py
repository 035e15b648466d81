"""Defines `Call`, the object that one call's caller, runner and watchdogs all share until the call ends."""

from __future__ import annotations

import enum
import logging
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from . import call_ids, clock, failures
from .call_state import CallSpec, Status
from .failures import Failure
from .mailbox import Mailbox
from .records import CallDetails, Outcome, Source

log = logging.getLogger("gpu_dash")

_RELEASE_WAIT_S = {"time_limit": 0.01, "cancelled": 0.02, "memory_limit": 0.5}
"""How long a stopped call's caller waits for the slot and memory to be released, by outcome.

The wait means that the caller's next call usually finds them free.
"""
_POLL_S = 0.001
_LONGEST_GRACE_S = 1.0
"""An upper bound on the time that a stopped call gets to end by itself. See `Call.stop_at_once`."""


class State(enum.IntEnum):
    """The stages of a call, and what it holds in each. `runtime/lifecycle.py` makes every change of state."""

    NEW = enum.auto()
    """The call holds nothing yet. The user's `check` function runs, and its arguments are prepared."""
    PLACING = enum.auto()
    """The call can run on any GPU, and gpu_dash is reading the GPUs' free memory to choose one."""
    QUEUED = enum.auto()
    """The call is queued for memory and a slot (one of its device's `max_concurrent` places)."""
    ADMITTED = enum.auto()
    """The call holds a slot and memory, and its work is starting or running."""
    RELEASED = enum.auto()
    """The call's work has ended, and it holds nothing. This state is final."""


TRANSITIONS: dict[State, tuple[State, ...]] = {
    State.NEW: (State.PLACING, State.QUEUED, State.RELEASED),
    State.PLACING: (State.QUEUED, State.RELEASED),
    State.QUEUED: (State.ADMITTED, State.QUEUED, State.RELEASED),
    State.ADMITTED: (State.PLACING, State.QUEUED, State.RELEASED),
    State.RELEASED: (),
}
"""A call goes back to PLACING to try another GPU, and back to QUEUED to run its CPU `fallback`."""


class Item(NamedTuple):
    """One value that a stream has yielded."""

    value: Any


class CallResult(NamedTuple):
    """How a call ended: with a value, or with a failure."""

    failure: Failure | None = None
    value: Any = None
    error: BaseException | None = None
    """The function's or the platform's exception, which the caller gets unchanged."""

    @classmethod
    def from_error(cls, error: BaseException, outcome: Outcome = "error") -> CallResult:
        return cls(failures.from_exception(error, outcome), error=error)


_NO_RESULT = CallResult()


class Call:
    """One call of a function. The call gets exactly one result, which wakes its caller.

    The result can come before the work has ended. For example, if a thread will not stop at its time limit,
    the caller gets an error while the thread still holds its slot.

    `record` writes the call to the history. It runs once, when the result is set.
    """

    # Only some calls set these. As class attributes, they cost other calls nothing.
    queue_s: float | None = None
    visitor: str | None = None
    inputs: Any = None
    """With `store_inputs="failed"`: a copy of the arguments, until the call is recorded."""

    def __init__(
        self, spec: CallSpec, source: Source, record: Callable[[Call, Failure | None], None]
    ) -> None:
        self.id = call_ids.new_id()
        self.spec = spec
        self.source = source
        self.started_at = time.time()
        self.made_at = clock.now()
        self.state = State.NEW
        self.admitted = False
        """Whether the latest attempt got a device. It stays true after the call is released."""
        self.status = Status()
        self.in_worker = False
        self.size: str | None = None
        self.requested_s: int | None = None
        self.granted_at: float | None = None
        """When ZeroGPU's reservation began."""
        self.first_output_at: float | None = None
        self.details = CallDetails()
        """What history will store besides the record. `core/recording.py` completes it."""
        self.fallback_reason: Outcome | None = None
        self.resume: Mailbox[None] = Mailbox()
        """Wakes a stream that is paused at a `yield`, to take its next step or to notice a stop."""
        self._inbox: Mailbox[Item | None] = Mailbox()
        self._result = _NO_RESULT
        self._outcome: Outcome | None = None
        self._result_lock = threading.Lock()
        """The first `set_result` acquires this lock and never releases it, so only one result is set."""
        self._record = record

    def move_to(self, state: State) -> bool:
        """Change the call's state. Return `False` if the call has already been released.

        For example, a caller that is interrupted releases its call while another thread may still move it.
        """
        earlier = self.state
        if earlier is State.RELEASED:
            return False
        if state not in TRANSITIONS[earlier]:
            raise RuntimeError(f"A call cannot go from {earlier.name} to {state.name}.")
        if state is not State.RELEASED:
            self.admitted = state is State.ADMITTED
            if not self.admitted and earlier in (State.QUEUED, State.ADMITTED):  # Another attempt begins.
                self.size = None
                self.use_status(Status(), in_worker=False)
        self.state = state
        return True

    @property
    def has_result(self) -> bool:
        return self._result_lock.locked()

    @property
    def released(self) -> bool:
        return self.state is State.RELEASED

    @property
    def display_state(self) -> str:
        """The call's state, as shown in `get_statistics()`, the metrics and the Stats tab."""
        if self.has_result:
            return "overdue"
        if not self.admitted:
            return "waiting"
        return "starting" if self.status.started_at is None else "running"

    def use_status(self, status: Status, in_worker: bool) -> None:
        """Replace the call's status, for example with a status in memory that is shared with a worker."""
        self.status, self.in_worker = status, in_worker
        if self.has_result:  # The call was stopped, but only the old status says so.
            status.cancelled_at = clock.now()

    def emit(self, value: Any) -> None:
        """Pass one item of a stream to the caller."""
        self.first_output_at = self.first_output_at or clock.now()
        self._inbox.put(Item(value))

    def set_result(self, result: CallResult) -> bool:
        """Record the call and wake its caller. Return `False` if the call already has a result.

        This never waits for a lock, which could deadlock: the garbage collector can close a stream, and so
        call this, on a thread that already holds the lock.
        """
        if not self._result_lock.acquire(blocking=False):
            return False
        failure = result.failure
        self._outcome = "ok" if failure is None else failure.outcome
        if failure is not None and not self.status.stopping:
            self.status.cancelled_at = clock.now()
        try:
            self._record(self, failure)
        except Exception:
            log.exception("A call of %s could not be recorded in full.", self.spec.name)
        self._result = result
        self._inbox.put(None)
        self.resume.put(None)
        return True

    def fail(self, failure: Failure) -> bool:
        return self.set_result(CallResult(failure))

    def cancel(self, why: str) -> bool:
        return not self.has_result and self.fail(failures.cancelled(self.spec.name, why))

    def stop_at_once(self, failure: Failure) -> bool:
        """Fail the call, and give it no time to clean up."""
        if stopped := self.fail(failure):
            self.status.cancelled_at = clock.now() - _LONGEST_GRACE_S  # The grace period is already over.
        return stopped

    def receive(self) -> Item | None:
        """Wait for the next item. Return `None` once the call has its result, which `take_result` gives."""
        while (item := self._inbox.get()) is not None:
            if not self._was_stopped():
                return item
        return None

    async def await_item(self) -> Item | None:
        """The async version of `receive`.

        For a stopped call, it also waits briefly for the release. `take_result` can then skip that wait,
        which would block the event loop.
        """
        import asyncio

        await self._inbox.wait_for_item()
        while (item := self._inbox.get()) is not None:
            if not self._was_stopped():
                return item
            await self._inbox.wait_for_item()
        until = time.monotonic() + self._release_wait_s()
        while not self.released and time.monotonic() < until:
            await asyncio.sleep(_POLL_S)
        return None

    def wait_for_release(self, until: float) -> None:
        """Wait until the call is released, or until `time.monotonic()` reaches `until`.

        It polls, since few calls wait here and creating a `threading.Event` would slow down every call.
        """
        while not self.released and time.monotonic() < until:
            time.sleep(_POLL_S)

    def take_result(self, wait_for_release: bool = True) -> Any:
        """Return the function's value to the caller, or raise the error that ended the call.

        With `wait_for_release`, first give a stopped call a moment to free its slot and memory.
        """
        (failure, value, error), self._result = self._result, _NO_RESULT
        if failure is not None and failure.toast is not None:
            if wait_for_release:
                self.wait_for_release(time.monotonic() + self._release_wait_s())
            error = failure.as_error(self.id)
            if failure.outcome != "cancelled":
                log.warning("%s", call_ids.with_short_id(failure.message, self.id))
        if error is None:
            return value
        try:
            raise error
        finally:
            # The error's traceback holds this frame. That cycle would keep the call's tensors alive.
            del error

    def _was_stopped(self) -> bool:
        """Return whether the call timed out or was cancelled.

        Its unread items are then dropped, so that a slow caller gets the error at once.
        """
        return self._outcome in ("time_limit", "cancelled")

    def _release_wait_s(self) -> float:
        return _RELEASE_WAIT_S.get(self._outcome or "", 0)
