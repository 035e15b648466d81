"""Works out why a call failed on ZeroGPU, from the error that the `spaces` client raised."""

from __future__ import annotations

from ..compat import spaces_errors, spaces_requests
from ..core import clock, failures
from ..core.call import Call, CallResult
from ..core.failures import Failure
from .workers import overrun


class ReusedWorkerDied(Exception):
    """A reused worker died just as the call was sent to it."""


def explain(call: Call, asked_at: float, error: Exception, report: Failure | None) -> CallResult:
    """Return the call's result for an error that the client raised.

    If the worker wrote its own failure, `report`, that failure is used instead.
    """
    name = call.spec.name
    if report is not None:
        return CallResult(report, error=error)
    if isinstance(error, ReusedWorkerDied):
        return CallResult(failures.worker_died(name, "ended just as the call was sent to it"))
    # `child.serve` sets the pid, after the client has started CUDA. So a pid means that the worker started
    # successfully.
    reached_worker = call.status.pid is not None
    outcome = spaces_errors.outcome_of(error, reached_worker)
    failure = failures.from_exception(error, outcome)._replace(traceback=None)
    if outcome == "cancelled":
        return CallResult(failures.cancelled(name, "the visitor left ZeroGPU's queue"))
    if outcome == "worker_died":
        failure = _explain_death(call, asked_at, failure)
    elif outcome == "quota_exceeded":
        call.details.quota_left_s = spaces_errors.quota_left_s(failure.message)
    elif outcome == "platform_error":
        why = f"ZeroGPU failed before {name} began: {failure.message}"
        if spaces_errors.is_from_worker(error):  # Only the error's class reaches this process.
            why = (
                f"ZeroGPU could not start a worker for {name}: {failure.message}. The log has the traceback."
            )
        failure = failure._replace(message=why)
    elif outcome == "out_of_memory":
        why = f'The app\'s weights did not fit on the GPU, so {name} did not begin. Try size="xlarge".'
        failure = failure._replace(message=why)
    return CallResult(failure, error=error)


def _explain_death(call: Call, asked_at: float, aborted: Failure) -> Failure:
    """Return why a worker died. The client says "GPU task aborted", whatever the reason."""
    name, exit_code = call.spec.name, spaces_requests.exit_code(call.status.pid)
    ended = None if exit_code is None else failures.worker_ended(name, exit_code)
    granted_at = max(asked_at, (call.granted_at or 0) - overrun.GRANT_LAG_S)
    is_overdue = call.requested_s is not None and clock.now() - granted_at >= call.requested_s
    if is_overdue and (ended is None or ended.cause not in ("segfault", "aborted")):
        why = f"{name} outlasted its {call.requested_s} s reservation. {call.spec.duration_advice}"
        return aborted._replace(
            outcome="reservation_exceeded", message=why, traceback=overrun.last_stack(call.id)
        )
    if ended is None:
        return aborted._replace(
            message=f"The worker of {name} died. It crashed, or was killed for the RAM that it used."
        )
    return aborted._replace(message=ended.message, cause=ended.cause)
