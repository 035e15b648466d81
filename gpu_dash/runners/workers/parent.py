"""The parent's side of a call that runs in a worker: it sends the call, watches it, and may kill it."""

from __future__ import annotations

import contextlib
import math
import os
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import psutil

from ...compat import gradio_internals, spaces_requests
from ...core import clock, failures
from ...core.call import CallResult
from ...core.failures import Failure
from ...core.signature import UserFunction
from ...limits import descendants, watchdog
from ...limits.guard import CLOSE_GRACE_S
from ..base import Job, Refused
from . import serialization, shared_status
from .child import WorkerRequest
from .serialization import Payload, Reducer

KILL_AFTER_S = 0.5
"""How long a stopped call gets to end before its worker is killed."""
_KILL_AFTER_END_S = 5.0
"""`KILL_AFTER_S` for a function that has ended. It is longer, as the worker may be sending its result."""
START_LIMIT_S = 300.0
"""How long a worker gets to start the function. This is far more than a cold start takes.

A new worker can hang, because a fork copies the locks that other threads hold, and nothing in the worker
releases them.
"""


class RemoteCall:
    """One call that runs in a worker. The constructor pickles the arguments, and may raise `Refused`."""

    def __init__(
        self,
        function: UserFunction,
        job: Job,
        reducer: Reducer | None = None,
        unpack: Callable[[Payload], Any] = serialization.unpack,
    ) -> None:
        self._function = function
        self._job = job
        self._call = job.call
        self._reducer = reducer
        self._unpack = unpack
        self._killed = False
        self._starting: tuple[int, float] | None = None
        try:
            # Use one pickle, so that a `progress` argument stays the same object that tqdm reports to.
            self._pickled = serialization.dumps(
                (job.args, job.kwargs, gradio_internals.capture_request()), reducer
            )
        except Exception as error:
            raise Refused(self._blame_argument() or self._unpicklable("An argument", error)) from None

    def run(
        self,
        send: Callable[[WorkerRequest], Iterator[Payload]],
        explain: Callable[[Exception, Failure | None], CallResult],
    ) -> CallResult:
        """Run the call in a worker, and return its result.

        `send` delivers the request to a worker and yields the output. If it raises, `explain` turns that
        error and the worker's own failure into a result.
        """
        call, table = self._call, shared_status.own_table()
        status = table.take()
        if status is None:
            return CallResult(
                failures.busy(f"{call.spec.name} was refused: {shared_status.SLOTS} calls are running.")
            )
        call.use_status(status, in_worker=True)
        watchdog.watch(self._check)
        try:
            if call.has_result:
                return CallResult()
            request = WorkerRequest(call.id, status.slot, call.spec, self._pickled, self._job.duration_s)
            return self._receive(send(request))
        except Exception as error:
            return self._result_of(error, explain)
        finally:
            watchdog.unwatch(self._check)
            table.give_back(status)

    def set_start_deadline(self, pid: int) -> None:
        """Give the worker `START_LIMIT_S` to start the function. The time limit begins only after that."""
        self._starting = pid, clock.now() + START_LIMIT_S

    def _result_of(
        self, error: Exception, explain: Callable[[Exception, Failure | None], CallResult]
    ) -> CallResult:
        report = None
        try:
            report = self._report()
            return CallResult(report) if report and report.toast else explain(error, report)
        except Exception as fault:  # `explain` runs methods of the app's own exception, which can raise.
            return CallResult(report or failures.from_exception(fault), error=fault)

    def _receive(self, sent: Iterator[Payload]) -> CallResult:
        call, value = self._call, None
        for payload in sent:
            if call.has_result:
                serialization.discard(payload)
                continue
            try:
                value = self._unpack(payload)
            except (Exception, SystemExit) as error:
                call.fail(self._unpicklable("The result", error))
                continue
            if self._function.streams:
                call.emit(value)
        return CallResult(self._report(), None if self._function.streams else value)

    def _report(self) -> Failure | None:
        status = self._call.status
        failure = status.failure()
        if failure is not None and failure.outcome == "unpicklable" and status.started_at is None:
            return self._blame_argument() or failure
        return failure

    def _check(self, now: float) -> float:
        """Kill the worker if it is late to start, or late to stop.

        The parent has to do this, because the worker's own watchdog cannot run while C code holds the GIL.
        """
        call, status, spec = self._call, self._call.status, self._call.spec
        if self._killed or not call.in_worker:
            return math.inf
        if status.started_at is None and (starting := self._starting) and now >= starting[1]:
            late = failures.worker_died(spec.name, f"had not started the call after {START_LIMIT_S:g} s")
            self._end(starting[0], late)
            return math.inf
        if status.pid is None:
            return math.inf
        grace_s = CLOSE_GRACE_S if self._function.streams else 0
        stopped_at = min(
            (status.started_at or math.inf) + spec.time_limit,
            status.failed_at or math.inf,
            (status.cancelled_at or math.inf) + grace_s,
        )
        kill_at = stopped_at + KILL_AFTER_S
        if status.ended_at is not None:
            kill_at = max(stopped_at, status.ended_at) + _KILL_AFTER_END_S if status.stopping else math.inf
        if now >= kill_at:
            overdue = failures.time_limit(spec.name, spec.time_limit, spec.time_advice)
            self._end(call.status.pid, status.failure() or overdue)
        return kill_at - now

    def _end(self, pid: float | None, failure: Failure) -> None:
        self._killed = True
        worker = descendants.child(pid)
        status = self._call.status
        if failure.toast is None:  # The function's own exception is lost with the worker.
            how = f"hung after its function had failed with {failure.error_type}: {failure.message}"
            failure = failures.worker_died(self._call.spec.name, how)._replace(
                traceback=failure.traceback, chained_error=failure.chained_error
            )
        # If the worker failed before the function started, leave the result to `run`, which names the bad
        # argument or lets another GPU be tried.
        if status.started_at is not None or status.failed_at is None:
            self._call.fail(failure)
        kill(worker)

    def _blame_argument(self) -> Failure | None:
        """Return a failure that names the first argument that cannot be pickled and unpickled, if any."""
        for name, value in self._function.name_arguments(self._job.args, self._job.kwargs).items():
            try:
                pickle.loads(serialization.dumps(value, self._reducer))
            except (Exception, SystemExit) as error:
                return self._unpicklable(f"Argument {name} ({type(value).__name__})", error)
        return None

    def _unpicklable(self, what: str, error: BaseException) -> Failure:
        return failures.unpicklable(self._call.spec.name, what, error)


def kill(worker: psutil.Process | None) -> None:
    """Kill a worker of this process, and every subprocess that it has started."""
    with contextlib.suppress(psutil.Error):  # psutil also notices a pid that has been reused.
        if worker is not None and worker.ppid() == os.getpid():
            spaces_requests.never_reuse(worker.pid)
            descendants.kill_with_descendants([worker])
