"""Running a call on ZeroGPU, through the real `spaces.GPU`: one request a call, and no retry."""

from __future__ import annotations

import contextlib
import math
import threading
import time
import weakref
from collections.abc import Iterator
from contextvars import copy_context
from functools import partial
from typing import Any

import psutil

from ..compat import spaces_internals
from ..compat.private_names import optional
from ..core import clock, failures
from ..core.call import Call, CallResult
from ..core.failures import Failure
from ..core.signature import UserFunction
from ..limits import descendants, watchdog
from . import zerogpu_weights
from .base import BlockingWork, Job, Work
from .workers import after_fork, child, file_descriptors, overrun, parent, serialization, shared_tensors
from .workers.child import WorkerRequest
from .workers.serialization import Payload

_HUNG_AFTER_S = 2.0
"""How long the client gets to notice that its worker has died."""


class _DeadOnArrival(Exception):
    pass


class ZeroGPURunner:
    def __init__(self, function: UserFunction, size: str | None) -> None:
        self._function = function
        self._size = size
        self._workers: dict[float, psutil.Process | None] = {}
        self._inherited = zerogpu_weights.Inherited()
        self._running = 0
        self._lock = threading.Lock()
        # A function that is decorated anew for each request would leave an idle worker each time.
        weakref.finalize(self, _kill_all, self._workers)

        def stream(order: WorkerRequest) -> Iterator[Payload]:
            yield from _serve(function, order)

        def call(order: WorkerRequest) -> list[Payload]:
            return list(_serve(function, order))

        self._on_gpu = spaces_internals.gpu(stream if function.streams else call, _duration_of, size)

    def prepare(self, job: Job) -> Work:
        call = job.call
        weights, tensors = zerogpu_weights.References(), shared_tensors.Arguments()

        def reduce(value: object) -> Any:
            reduced = weights.reduce(value)
            return tensors.reduce(value) if reduced is NotImplemented else reduced

        # The client unpickles a result on its caller's thread, and a stream's items in its torch modes.
        unpack = (
            _unpack_in_modes
            if self._function.streams or spaces_internals.in_torch_modes()
            else serialization.unpack
        )
        remote_call = parent.RemoteCall(self._function, job, reduce, unpack)
        call.size = self._size or spaces_internals.default_size()

        def run() -> CallResult:
            file_descriptors.connect()
            with self._workers_that_have(weights):
                send = partial(self._send, job, remote_call)
                result = remote_call.run(send, partial(_explain, call, remote_call, clock.now()))
            file_descriptors.discard(call.id)
            if result.failure is not None or call.has_result:
                serialization.sweep(call.id)
            return result

        return BlockingWork(job, partial(copy_context().run, run))

    @contextlib.contextmanager
    def _workers_that_have(self, weights: zerogpu_weights.References) -> Iterator[None]:
        """End idle workers that were forked before these weights were moved to cuda, or changed."""
        with self._lock:
            if not self._running and (not self._workers or self._inherited.lacks(weights)):
                _kill_all(self._workers)
                _await_death(self._workers)
                self._inherited.renew(weights)
            self._running += 1
        try:
            yield
        finally:
            with self._lock:
                self._running -= 1

    def _send(self, job: Job, remote_call: parent.RemoteCall, order: WorkerRequest) -> Iterator[Payload]:
        call = job.call
        call.requested_s = spaces_internals.requested_seconds(order.duration_s, self._size)
        request = spaces_internals.follow_request(lambda: not call.has_result)
        request.on_grant, request.on_fork = partial(_note_grant, call), remote_call.await_start
        after_fork.request_seeds()
        watch = _DeathWatch(job, request)
        programs = overrun.Programs(call.status)
        watchdog.watch(watch.check)
        watchdog.watch(programs.check)
        try:
            assert isinstance(order.arguments, bytes)
            for payload in self._on_gpu(
                order._replace(arguments=serialization.pack(order.arguments, call.id))
            ):
                yield payload
                watch.heard_at = clock.now()
        except Exception as error:
            request.release()
            # A worker that raised is never used again, but its helper threads may run on.
            parent.kill(descendants.child(call.status.pid))
            programs.kill()
            if (output := spaces_internals.output_of(error)) is not None:
                yield from output
                return
            if request.met_a_dead_worker(error):
                raise _DeadOnArrival from None
            raise
        finally:
            watchdog.unwatch(watch.check)
            watchdog.unwatch(programs.check)
        if (pid := call.status.pid) is not None and (call.status.forked_at or pid not in self._workers):
            for known, process in list(self._workers.items()):
                if process is None or not process.is_running():
                    self._workers.pop(known, None)
            self._workers[pid] = descendants.child(pid)


class _DeathWatch:
    """The client hangs, with the GPU held, if its worker dies part-way through a long message."""

    def __init__(self, job: Job, request: spaces_internals.Request) -> None:
        self.heard_at = clock.now()
        self._job = job
        self._request = request
        self._looked_at = self.heard_at

    def check(self, now: float) -> float:
        call = self._job.call
        if now < self._looked_at + _HUNG_AFTER_S / 4:
            return math.inf
        self._looked_at, pid = now, call.status.pid
        if pid is None or self._request.released or psutil.pid_exists(int(pid)):
            self.heard_at = now
        elif now >= self.heard_at + _HUNG_AFTER_S:
            watchdog.unwatch(self.check)
            threading.Thread(target=self._give_up, name="gpu-dash-release", daemon=True).start()
        return math.inf

    def _give_up(self) -> None:
        job = self._job
        self._request.release()
        serialization.sweep(job.call.id)
        file_descriptors.discard(job.call.id)
        job.on_end(CallResult(failures.worker_died(job.call.spec.name, "ended while it was sending")))


def _note_grant(call: Call) -> None:
    call.granted_at = clock.now()
    if call.requested_s is not None:
        call.status.reserved_until = call.granted_at + call.requested_s


def _duration_of(order: WorkerRequest) -> int | None:
    return order.duration_s


def _kill_all(workers: dict[float, psutil.Process | None]) -> None:
    for process in list(workers.values()):
        parent.kill(process)


def _await_death(workers: dict[float, psutil.Process | None]) -> None:
    """Forget these workers once they have gone. The client would send a call to one that is dying."""
    until = time.monotonic() + _HUNG_AFTER_S
    while workers:
        process = workers.popitem()[1]
        while process is not None and process.is_running() and time.monotonic() < until:
            time.sleep(watchdog.TICK_S)


def _unpack_in_modes(payload: Payload) -> Any:
    """Unpickle in the client's torch modes, where a compiled model can move its weights to cuda."""
    with contextlib.ExitStack() as modes:
        with optional("results that move to cuda as they are unpickled"):
            for mode in spaces_internals.torch_modes():
                modes.enter_context(mode)
        return serialization.unpack(payload)


def _serve(function: UserFunction, order: WorkerRequest) -> Iterator[Payload]:
    result: list[Payload] = []
    try:
        for data in child.serve(function, order, dumps=partial(shared_tensors.dumps_result, order.call_id)):
            if function.streams:
                yield serialization.pack(data, order.call_id)
            else:
                result.append(serialization.pack(data, order.call_id))
    except GeneratorExit:
        raise
    except BaseException as reason:
        error = _retire(reason, result)
    else:
        yield from result
        return
    raise error


def _retire(reason: BaseException, output: list[Payload]) -> Exception:
    """End this worker's programs, and return the error to raise. The client drops a worker that raises."""
    descendants.kill_below(psutil.Process())
    if isinstance(reason, child.Retire):
        return spaces_internals.quiet_error(output if isinstance(reason, child.Broken) else None)
    return spaces_internals.sendable(reason.error if isinstance(reason, child.Raised) else reason)


def _explain(
    call: Call, remote_call: parent.RemoteCall, asked_at: float, error: Exception, report: Failure | None
) -> CallResult:
    """Name the cause of an error that the client raised. The worker's own `report` comes first."""
    name = call.spec.name
    if report is not None:
        return CallResult(report, error=error)
    if isinstance(error, _DeadOnArrival):
        return CallResult(failures.worker_died(name, "ended just as the call was sent to it"))
    reached_worker = call.status.pid is not None  # Our code sets it, after the client has started CUDA.
    failure = failures.raised(error, spaces_internals.outcome_of(error, reached_worker))._replace(
        traceback=None
    )
    if failure.outcome == "cancelled":
        return CallResult(failures.cancelled(name, "the visitor left ZeroGPU's queue"))
    if failure.outcome == "worker_died":
        granted_at = max(asked_at, (call.granted_at or 0) - overrun.GRANT_LAG_S)
        if call.requested_s is not None and clock.now() - granted_at >= call.requested_s:
            why = f"{name} outlasted its {call.requested_s} s reservation. Raise it with duration=…."
            failure = failure._replace(
                outcome="reservation_exceeded", message=why, traceback=overrun.last_stack(call.id)
            )
        elif remote_call.has_new_worker and not reached_worker:
            why = f"ZeroGPU's new worker died before {name} began."
            failure = failure._replace(outcome="platform_error", message=why)
        else:
            why = f"The worker of {name} died. It crashed, or was killed for the RAM that it used."
            failure = failure._replace(message=why)
    elif failure.outcome == "platform_error":
        why = f"ZeroGPU failed before {name} began: {failure.message}"
        if spaces_internals.is_from_worker(error):  # Only the error's class reaches this process.
            why = (
                f"ZeroGPU could not start a worker for {name}: {failure.message}. The log has the traceback."
            )
        failure = failure._replace(message=why)
    elif failure.outcome == "out_of_memory":
        why = f'The app\'s weights did not fit on the GPU, so {name} did not begin. Try size="xlarge".'
        failure = failure._replace(message=why)
    return CallResult(failure, error=error)
