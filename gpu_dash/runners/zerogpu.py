"""Runs a call on ZeroGPU through the real `spaces.GPU`, with one request for each call and no retry."""

from __future__ import annotations

import contextlib
import math
import pickle
import threading
import time
import weakref
from collections.abc import Iterator
from contextvars import copy_context
from functools import partial
from typing import Any

import psutil

from ..compat import spaces_errors, spaces_internals, spaces_requests
from ..compat.private_names import optional
from ..core import clock, failures
from ..core.call import Call, CallResult
from ..core.signature import UserFunction
from ..limits import descendants, watchdog
from . import zerogpu_failures, zerogpu_weights
from .base import BlockingWork, Job, Work
from .workers import child, file_descriptors, overrun, parent, seeds, serialization, shared_tensors
from .workers.child import WorkerRequest
from .workers.serialization import Payload

_HUNG_AFTER_S = 2.0
"""How long the client gets to notice that its worker has died."""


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

        def stream(request: WorkerRequest) -> Iterator[Payload]:
            yield from _serve(function, request)

        def call(request: WorkerRequest) -> list[Payload]:
            return list(_serve(function, request))

        self._on_gpu = spaces_internals.gpu(stream if function.streams else call, _duration_of, size)

    def prepare(self, job: Job) -> Work:
        call = job.call
        weights, tensors = zerogpu_weights.References(), shared_tensors.Arguments()

        def reduce(value: object) -> Any:
            reduced = weights.reduce(value)
            return tensors.reduce(value) if reduced is NotImplemented else reduced

        # Unpickle as `spaces` does. It unpickles a stream's items in its torch modes, and a plain result on
        # the caller's thread, where those modes may be off.
        unpack = (
            _unpack_in_modes
            if self._function.streams or spaces_internals.in_torch_modes()
            else serialization.unpack
        )
        remote_call = parent.RemoteCall(self._function, job, reduce, unpack)
        call.size = self._size or spaces_internals.default_size()

        def run() -> CallResult:
            file_descriptors.connect()
            with self._running_with_weights(weights):
                send = partial(self._send, job, remote_call)
                result = remote_call.run(send, partial(zerogpu_failures.explain, call, clock.now()))
            file_descriptors.discard(call.id)
            if result.failure is not None or call.has_result:
                serialization.remove_files(call.id)
            return result

        return BlockingWork(job, partial(copy_context().run, run))

    @contextlib.contextmanager
    def _running_with_weights(self, weights: zerogpu_weights.References) -> Iterator[None]:
        """Count a call as running for the block, after killing idle workers whose weights are out of date.

        A worker is out of date if it was forked before these weights were moved to cuda, or before their
        values changed.
        """
        with self._lock:
            if not self._running and (not self._workers or self._inherited.lacks(weights)):
                _kill_all(self._workers)
                _wait_for_exit(self._workers)
                self._inherited.renew(weights)
            self._running += 1
        try:
            yield
        finally:
            with self._lock:
                self._running -= 1

    def _send(self, job: Job, remote_call: parent.RemoteCall, request: WorkerRequest) -> Iterator[Payload]:
        """Send the request through `spaces.GPU`, and yield the payloads that come back."""
        call = job.call
        call.requested_s = spaces_internals.requested_seconds(request.duration_s, self._size)
        gpu_request = spaces_requests.follow_request(lambda: not call.has_result)
        gpu_request.on_grant, gpu_request.on_fork = partial(_note_grant, call), remote_call.set_start_deadline
        seeds.request()
        watch = _DeadWorkerWatch(job, gpu_request)
        subprocesses = overrun.Subprocesses(call.status)
        watchdog.watch(watch.check)
        watchdog.watch(subprocesses.check)
        try:
            assert isinstance(request.arguments, bytes)
            packed = request._replace(arguments=serialization.pack(request.arguments, call.id))
            for payload in self._on_gpu(packed):
                yield payload
                watch.heard_at = clock.now()
        except Exception as error:
            gpu_request.release()
            # The client never reuses a worker that raised, but the worker's helper threads may still be
            # running. So kill the worker.
            parent.kill(descendants.child(call.status.pid))
            subprocesses.kill()
            if (output := spaces_errors.output_of(error)) is not None:
                yield from output
                return
            if gpu_request.is_dead_worker_error(error):
                raise zerogpu_failures.ReusedWorkerDied from None
            raise
        finally:
            watchdog.unwatch(watch.check)
            watchdog.unwatch(subprocesses.check)
        if (pid := call.status.pid) is not None and (call.status.forked_at or pid not in self._workers):
            for known, process in list(self._workers.items()):
                if process is None or not process.is_running():
                    self._workers.pop(known, None)
            self._workers[pid] = descendants.child(pid)


class _DeadWorkerWatch:
    """Releases the GPU and fails the call if the client does not notice that its worker has died.

    The client hangs, with the GPU held, if the worker dies in the middle of a long message.
    """

    def __init__(self, job: Job, gpu_request: spaces_requests.Request) -> None:
        self.heard_at = clock.now()
        self._job = job
        self._gpu_request = gpu_request
        self._looked_at = self.heard_at

    def check(self, now: float) -> float:
        call = self._job.call
        if now < self._looked_at + _HUNG_AFTER_S / 4:
            return math.inf
        self._looked_at, pid = now, call.status.pid
        if pid is None or self._gpu_request.released or psutil.pid_exists(int(pid)):
            self.heard_at = now
        elif now >= self.heard_at + _HUNG_AFTER_S:
            watchdog.unwatch(self.check)
            threading.Thread(target=self._give_up, name="gpu-dash-release", daemon=True).start()
        return math.inf

    def _give_up(self) -> None:
        job = self._job
        self._gpu_request.release()
        serialization.remove_files(job.call.id)
        file_descriptors.discard(job.call.id)
        job.on_end(CallResult(failures.worker_died(job.call.spec.name, "ended while it was sending")))


def _note_grant(call: Call) -> None:
    call.granted_at = clock.now()
    if call.requested_s is not None:
        call.status.reserved_until = call.granted_at + call.requested_s


def _duration_of(request: WorkerRequest) -> int | None:
    return request.duration_s


def _kill_all(workers: dict[float, psutil.Process | None]) -> None:
    for process in list(workers.values()):
        parent.kill(process)


def _wait_for_exit(workers: dict[float, psutil.Process | None]) -> None:
    """Wait for these workers to exit, and remove them from `workers`.

    A worker holds its GPU memory until it has exited, and the next worker may need that memory.
    """
    until = time.monotonic() + _HUNG_AFTER_S
    while workers:
        process = workers.popitem()[1]
        while process is not None and process.is_running() and time.monotonic() < until:
            time.sleep(watchdog.TICK_S)


def _unpack_in_modes(payload: Payload) -> Any:
    """Unpickle in the client's torch modes, where a compiled model can move its weights to cuda."""
    if isinstance(payload, bytes) and pickle.STACK_GLOBAL not in payload:
        return pickle.loads(payload)  # It names no class or function. Entering the modes would take longer.
    with contextlib.ExitStack() as modes:
        with optional("results that move to cuda as they are unpickled"):
            for mode in spaces_internals.torch_modes():
                modes.enter_context(mode)
        return serialization.unpack(payload)


def _serve(function: UserFunction, request: WorkerRequest) -> Iterator[Payload]:
    """Run one call inside the ZeroGPU worker, and yield its payloads."""
    result: list[Payload] = []
    dumps = partial(shared_tensors.dumps_result, request.call_id)
    try:
        for data in child.serve(function, request, dumps=dumps):
            if function.streams:
                yield serialization.pack(data, request.call_id)
            else:
                result.append(serialization.pack(data, request.call_id))
    except GeneratorExit:
        raise
    except BaseException as reason:
        error = _retire(reason, result)
    else:
        yield from result
        return
    raise error


def _retire(reason: BaseException, output: list[Payload]) -> Exception:
    """Kill this worker's subprocesses, and return an error to raise, so that the client drops the worker."""
    descendants.kill_descendants(psutil.Process())
    if isinstance(reason, child.RetireWorker):
        return spaces_errors.make_quiet_error(output if isinstance(reason, child.CudaBroken) else None)
    return spaces_errors.make_sendable(reason.error if isinstance(reason, child.FunctionRaised) else reason)
