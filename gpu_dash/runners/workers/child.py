"""The part of a call that runs inside a forked worker. It touches no lock, log or file of the parent's."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...compat import gradio_internals, threading_internals
from ...core import clock, failures
from ...core.call_state import CallSpec
from ...core.context import set_worker_context
from ...core.signature import UserFunction
from ...devices import cuda
from ...limits.guard import Guard
from ...limits.watchdog import TICK_S
from . import after_fork, async_bridge, cuda_health, overrun, serialization, shared_status
from .serialization import Payload

_HELPERS_GRACE_S = 0.25

Dumps = Callable[[object], bytes]

_forked_at: list[float] = []


def note_fork_time() -> None:
    _forked_at[:] = [clock.now()]


class WorkerRequest(NamedTuple):
    """One call, as it is sent to a worker."""

    call_id: str
    slot: int
    spec: CallSpec
    arguments: Payload
    duration_s: int | None


class Retire(Exception):
    """The worker must not serve another call. Why is on the board."""


class Broken(Retire):
    """The call has run to its end and sent its output, but it has broken the worker's CUDA context."""


class Raised(Exception):
    """Carries the function's own error, which a generator could not raise if it were a StopIteration."""

    def __init__(
        self, error: BaseException, earlier_threads: list[threading.Thread], broke_cuda: bool
    ) -> None:
        self.error = error
        self.earlier_threads = earlier_threads
        self.broke_cuda = broke_cuda


def serve(
    function: UserFunction, order: WorkerRequest, isolated: bool = False, dumps: Dumps = serialization.dumps
) -> Iterator[bytes]:
    """Yield the pickled result, or each item of the stream. Raises Raised or Retire."""
    status = shared_status.inherited().attach(order.slot)
    if _forked_at:
        status.forked_at = _forked_at.pop()
        after_fork.release_parent_resources()
        after_fork.apply_seeds()
    status.pid = os.getpid()
    try:
        try:
            args, kwargs, request = serialization.unpack(order.arguments)
        except Exception as error:
            status.fail(failures.unpicklable(order.spec.name, "An argument", error), clock.now())
            raise Retire from None
        spec = order.spec
        if spec.is_placed and spec.device != "cpu" and (problem := cuda.first_allocation(spec.device)):
            status.fail(failures.card_failed(spec.name, spec.device, problem), clock.now())
            raise Retire
        gradio_internals.restore(request)
        guard = Guard(order.spec, status, isolated=isolated)
        set_worker_context(guard.context)
        threads = threading.enumerate()
        bound = async_bridge.bind(function, args, kwargs, guard.context, keep_loop=True)
        with overrun.noting_stack(order.call_id, status, guard.interrupter):
            for item in guard.run(bound, function.streams):
                yield from _pickled(dumps, item, order, status)
        # An interrupt does not reach helper threads, and may have left any state half changed.
        if guard.interrupter.sent:
            raise Retire
        failure = status.failure()
        broke_cuda = cuda_health.is_broken(spec.device, failure)
        if (own_error := guard.take_error()) is not None:
            raise Raised(own_error, threads, broke_cuda)
        was_stopped = status.cancelled_at is not None or (failure is not None and failure.toast is not None)
        if was_stopped and helpers_run_on(threads):
            raise Retire
        if not function.streams and (failure is None or failure.toast is None):
            yield from _pickled(dumps, guard.value, order, status)
        guard.value = None
        if broke_cuda:
            raise Broken
    finally:
        # What an idle worker has cached would stand in the way of placing its own next call.
        if order.spec.is_placed or (order.spec.tuning and order.spec.tuning.frees_cache):
            with contextlib.suppress(RuntimeError):  # CUDA has failed, as the call's own error says.
                cuda.free_cache()
        status.detach()  # A helper thread may still hold the context, when the slot serves another call.


def helpers_run_on(earlier: list[threading.Thread]) -> bool:
    """Whether threads that the call started are alive still, after a moment in which to notice its end."""
    until = time.monotonic() + _HELPERS_GRACE_S
    while any(t not in earlier and not threading_internals.is_ours(t) for t in threading.enumerate()):
        if time.monotonic() >= until:
            return True
        time.sleep(TICK_S)
    return False


def _pickled(
    dumps: Dumps, value: object, order: WorkerRequest, status: shared_status.SharedStatus
) -> Iterator[bytes]:
    try:
        data = dumps(value)
    except BaseException as error:  # A `__reduce__` can raise anything, and no signal reaches this thread.
        what = f"The result ({type(value).__name__})"
        status.fail(failures.unpicklable(order.spec.name, what, error), clock.now())
    else:
        yield data
