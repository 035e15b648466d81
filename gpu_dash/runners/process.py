"""Runs a call with `isolate=True` in a forked worker, which is reused between calls and can be killed."""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import time
import weakref
from collections.abc import Iterator
from contextvars import copy_context
from functools import partial
from queue import Empty
from typing import Any

from ..compat import gradio_internals
from ..core import failures
from ..core.call import Call, CallResult
from ..core.failures import Failure
from ..core.signature import UserFunction
from ..devices import cuda
from ..errors import GPUDashError, SettingsError
from ..limits import torch_state, watchdog
from .base import BlockingWork, Job, Work
from .workers import child_loop, seeds, serialization
from .workers.child import CudaBroken, RetireWorker, WorkerRequest
from .workers.fork import Fork
from .workers.parent import KILL_AFTER_S, RemoteCall

_MAX_ITEMS_AHEAD = 8
"""How many items a stream may run ahead of its caller. The socket's buffer can hold more items."""
_CUDA_BEFORE_FORK_WARNING = (
    "%s cannot use the GPU with isolate=True, as the app has touched CUDA, most likely by calling "
    "torch.cuda.is_available(). Use get_gpu_manager().get_device_string() in its place."
)

log = logging.getLogger("gpu_dash")


class _WorkerDied(Exception):
    """The worker died. The argument is its exit code."""


class _Raised(Exception):
    """The function raised. Its pickled exception is the argument."""


class WorkerTraceback(Exception):
    """The `__cause__` of an exception from a worker. It shows the traceback, which pickling drops."""


class ProcessRunner:
    def __init__(self, function: UserFunction) -> None:
        if (problem := _why_cannot_fork()) is not None:
            raise SettingsError(problem)
        self._function = function
        self._idle: list[Fork] = []
        weakref.finalize(self, _kill_all, self._idle)

    def prepare(self, job: Job) -> Work:
        remote = RemoteCall(self._function, job)
        send = partial(self._send, job.call, remote, torch_state.capture_modes())
        work = partial(copy_context().run, remote.run, send, partial(_explain, job.call))
        caller_is_free = not self._function.streams and not self._function.is_async
        return BlockingWork(job, work, can_use_caller=caller_is_free)

    def _send(
        self, call: Call, remote: RemoteCall, modes: torch_state.Modes | None, request: WorkerRequest
    ) -> Iterator[Any]:
        """Send the request to an idle or new worker, and yield the pickled values that come back."""
        message = child_loop.dump_request(request, modes)
        while True:
            warm = self._take_idle()
            worker = warm or self._fork()
            call.status.pid = worker.pid
            remote.set_start_deadline(worker.pid)
            try:
                worker.send(message)
                raised = yield from self._listen(call, worker)
            except CudaBroken:
                worker.kill_and_wait()
                return
            except (EOFError, OSError):
                exit_code = worker.kill_and_wait()
                if warm and call.status.started_at is None and not (call.has_result or call.status.stopping):
                    continue  # The worker died while idle, before the function began. Try another worker.
                raise _WorkerDied(exit_code) from None
            except BaseException as error:
                try:
                    if isinstance(error, KeyboardInterrupt):
                        _cancel_and_wait(call)
                finally:
                    worker.kill_and_wait()
                raise
            worker.idle_since = time.monotonic()
            self._idle.append(worker)
            if raised is not None:
                raise raised
            return

    def _listen(self, call: Call, worker: Fork) -> Any:
        """Yield the worker's output until the call ends.

        If the function raised, its error is returned when the worker can be reused, and raised when it
        cannot.
        """
        ahead = 0
        while True:
            kind, body = worker.receive()
            if kind == child_loop.ITEM:
                yield body
                ahead += 1
                if ahead > _MAX_ITEMS_AHEAD:
                    _wait_for_caller(call)
            elif kind == child_loop.RESULT:
                yield body
                return None
            elif kind == child_loop.EVENT:
                gradio_internals.replay(*pickle.loads(body))
            elif kind == child_loop.LAST_END:
                raise CudaBroken
            elif kind == child_loop.RETIRE:
                raise RetireWorker
            elif kind == child_loop.LAST_ERROR:
                raise _Raised(body)
            else:
                return _Raised(body) if kind == child_loop.ERROR else None

    def _take_idle(self) -> Fork | None:
        with contextlib.suppress(IndexError):
            while not (worker := self._idle.pop()).is_usable():
                worker.kill()
            return worker
        return None

    def _fork(self) -> Fork:
        if (problem := _why_cannot_fork()) is not None:
            raise GPUDashError(problem)
        seeds.request()
        return Fork(partial(child_loop.serve, self._function))


def _why_cannot_fork() -> str | None:
    """Return why this process cannot fork a worker, or `None` if it can."""
    if not hasattr(os, "fork"):
        return "isolate=True needs fork, which this system lacks. Remove it, and the call runs on a thread."
    if cuda.initialised_torch() is not None:
        return (
            "isolate=True cannot fork a worker, as CUDA is already initialised in this process. "
            "Load the weights inside the function, or remove isolate."
        )
    return None


def _wait_for_caller(call: Call) -> None:
    while call.status.ended_at is None and not call.status.stopping:
        with contextlib.suppress(Empty):
            return call.resume.get(timeout=watchdog.TICK_S)


def _cancel_and_wait(call: Call) -> None:
    call.cancel("its caller was interrupted")
    until = time.monotonic() + KILL_AFTER_S
    while call.status.ended_at is None and time.monotonic() < until:
        time.sleep(watchdog.TICK_S)


def _kill_all(workers: list[Fork]) -> None:
    for worker in workers:
        worker.kill()


def _explain(call: Call, error: Exception, report: Failure | None) -> CallResult:
    """Return the call's result for an error that `_send` raised.

    `report` is the failure that the worker wrote to the shared status, if any.
    """
    if isinstance(error, _Raised) and report is not None:
        function_error = serialization.loads_error(error.args[0], f"{report.error_type}: {report.message}")
        if "CUDA in forked subprocess" in report.message:
            log.warning(_CUDA_BEFORE_FORK_WARNING, call.spec.name)
        # A plain assignment would fail if the exception is a frozen dataclass.
        object.__setattr__(function_error, "__cause__", WorkerTraceback(f"\n{report.traceback}"))
        return CallResult(report, error=function_error)
    if isinstance(error, _WorkerDied):
        return CallResult(failures.worker_ended(call.spec.name, error.args[0]))
    return CallResult.from_error(error)
