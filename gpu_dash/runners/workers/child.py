"""The part of a call that runs inside a forked worker. It uses none of the parent's locks, logs or files."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from ...compat import gradio_internals, threading_internals
from ...core import clock, environment, failures
from ...core.call_state import CallSpec
from ...core.context import set_worker_context
from ...core.signature import Args, Kwargs, UserFunction
from ...devices import cuda
from ...emulator.checks import calls
from ...limits.guard import Guard
from ...limits.watchdog import TICK_S
from . import after_fork, async_bridge, cuda_health, overrun, seeds, serialization, shared_status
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


class RetireWorker(Exception):
    """The worker must not serve another call. The call's shared status has the failure, if there is one."""


class CudaBroken(RetireWorker):
    """The call finished and sent its output, but it left the worker's CUDA context unusable."""


class FunctionRaised(Exception):
    """Wraps the function's own error, because a generator cannot raise a StopIteration directly."""

    def __init__(
        self, error: BaseException, earlier_threads: list[threading.Thread], broke_cuda: bool
    ) -> None:
        self.error = error
        self.earlier_threads = earlier_threads
        self.broke_cuda = broke_cuda


def serve(
    function: UserFunction, request: WorkerRequest, isolated: bool = False, dumps: Dumps = serialization.dumps
) -> Iterator[bytes]:
    """Run one call, and yield its pickled result or each pickled item of its stream.

    This raises FunctionRaised for the function's own error, and RetireWorker if the worker must not be
    reused.
    """
    status = shared_status.inherited_table().attach(request.slot)
    if _forked_at:
        status.forked_at = _forked_at.pop()
        after_fork.release_parent_resources()
        seeds.apply()
    status.pid = os.getpid()
    try:
        args, kwargs = _set_up(request, status)
        guard = Guard(request.spec, status, isolated=isolated)
        set_worker_context(guard.context)
        threads = threading.enumerate()
        bound = async_bridge.bind(function, args, kwargs, guard.context, keep_loop=True)
        if environment.is_emulated():
            watch = calls.stream if function.streams else calls.call
            bound = partial(watch, bound, function.target, args, kwargs)
        with overrun.saving_stack(request.call_id, status, guard.interrupter):
            for item in guard.run(bound, function.streams):
                yield from _pickled(dumps, item, request, status)
        # An interrupt does not reach helper threads, and may have left any state half changed. So an
        # interrupted worker is not reused.
        if guard.interrupter.sent:
            raise RetireWorker
        failure = status.failure()
        broke_cuda = cuda_health.is_broken(request.spec.device, failure)
        if (own_error := guard.take_error()) is not None:
            raise FunctionRaised(own_error, threads, broke_cuda)
        was_stopped = status.cancelled_at is not None or (failure is not None and failure.toast is not None)
        if was_stopped and helpers_still_running(threads):
            raise RetireWorker
        if not function.streams and (failure is None or failure.toast is None):
            yield from _pickled(dumps, guard.value, request, status)
        guard.value = None
        if broke_cuda:
            raise CudaBroken
    finally:
        # Free the cache, or the idle worker's cached VRAM would count as used when a GPU is chosen for its
        # next call.
        if request.spec.is_placed or (request.spec.tuning and request.spec.tuning.frees_cache):
            with contextlib.suppress(RuntimeError):  # CUDA has failed, as the call's own error says.
                cuda.free_cache()
        # Stop using the shared slot: a helper thread may still use this status after the slot has gone to
        # another call.
        status.detach()


def _set_up(request: WorkerRequest, status: shared_status.SharedStatus) -> tuple[Args, Kwargs]:
    """Return the call's arguments, and restore its Gradio request. Raises RetireWorker if it cannot run."""
    spec = request.spec
    try:
        args, kwargs, gradio_request = serialization.unpack(request.arguments)
    except Exception as error:
        status.fail(failures.unpicklable(spec.name, "An argument", error), clock.now())
        raise RetireWorker from None
    if spec.is_placed and spec.device != "cpu" and (problem := cuda.try_allocation(spec.device)):
        status.fail(failures.gpu_failed(spec.name, spec.device, problem), clock.now())
        raise RetireWorker
    gradio_internals.restore_request(gradio_request)
    return args, kwargs


def helpers_still_running(earlier: list[threading.Thread]) -> bool:
    """Return whether any thread that the call started is still alive after a short grace period."""
    until = time.monotonic() + _HELPERS_GRACE_S
    while any(
        t not in earlier and not threading_internals.is_gpu_dash_thread(t) for t in threading.enumerate()
    ):
        if time.monotonic() >= until:
            return True
        time.sleep(TICK_S)
    return False


def _pickled(
    dumps: Dumps, value: object, request: WorkerRequest, status: shared_status.SharedStatus
) -> Iterator[bytes]:
    try:
        data = dumps(value)
    except BaseException as error:
        # A `__reduce__` can raise anything, and Ctrl-C never reaches this thread, so it is safe to catch
        # everything.
        what = f"The result ({type(value).__name__})"
        status.fail(failures.unpicklable(request.spec.name, what, error), clock.now())
    else:
        yield data
