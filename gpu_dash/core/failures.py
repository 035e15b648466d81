"""Defines `Failure`, which says why a call failed, and builds the exception that the caller gets.

A `Failure` is plain data, so a worker process can send it to its parent.
"""

from __future__ import annotations

import signal
from typing import Literal, NamedTuple

from .. import errors
from . import call_ids
from .records import Outcome
from .tracebacks import format_causes, format_traceback, message_of

_ERROR_CLASSES: dict[Outcome, tuple[type[errors.GPUDashError], str]] = {
    "time_limit": (errors.TimeLimitExceeded, "Time limit"),
    "memory_limit": (errors.MemoryLimitExceeded, "Memory limit"),
    "busy": (errors.ResourcesUnavailable, "Busy"),
    "cancelled": (errors.CallCancelled, "Cancelled"),
    "worker_died": (errors.WorkerDied, "Worker stopped"),
    "unpicklable": (errors.Unpicklable, "App error"),
}
"""The exception class and the toast title for each outcome that gpu_dash itself raises."""

_CAUSE_OF_SIGNAL: dict[int, str] = {signal.SIGABRT: "aborted"} | {
    getattr(signal, name): "segfault"
    for name in ("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE")
    if hasattr(signal, name)
}
"""The slug of the known error for each signal that a crash raises. Any other signal came from outside."""

Subtype = Literal["budget", "container", "gpu"]
"""The cause, for an outcome with several causes: `max_memory_gb`, the container's RAM, or a faulty GPU."""

_RECORDED_TYPES: dict[Subtype | None, str] = {
    "budget": "MemoryLimitExceeded (budget)",
    "container": "MemoryLimitExceeded (container)",
    "gpu": "ResourcesUnavailable (card)",
}
"""The `error_type` text that is stored for each subtype. Stored history and users' programs rely on it."""


class Failure(NamedTuple):
    """Why a call failed. `message` is for the app's maintainer."""

    outcome: Outcome
    error_type: str | None
    message: str
    traceback: str | None = None
    toast: str | None = None
    """The message for the visitor.

    If it is set, the caller gets a gpu_dash error in place of any exception that the function raised.
    """

    subtype: Subtype | None = None
    chained_error: str | None = None
    cause: str | None = None
    """The slug of a known error, if it was found from more than the error's text."""

    @property
    def recorded_type(self) -> str | None:
        """The `error_type` of the call's `CallRecord`."""
        return _RECORDED_TYPES.get(self.subtype, self.error_type)

    def as_error(self, call_id: str) -> errors.GPUDashError:
        """Return the error for the caller. Its toast ends with the call's short id."""
        kind, title = _ERROR_CLASSES[self.outcome]
        toast = call_ids.with_short_id(self.toast or self.message, call_id)
        return errors.make_user_error(kind, self.message, title, toast)


def subtype_of(recorded_type: str | None) -> Subtype | None:
    """Return the subtype that a record's `error_type` stands for, if any."""
    return next((subtype for subtype, text in _RECORDED_TYPES.items() if text == recorded_type), None)


def _make_failure(outcome: Outcome, message: str, toast: str) -> Failure:
    """Return a failure for which the caller gets one of gpu_dash's own errors."""
    return Failure(outcome, _ERROR_CLASSES[outcome][0].__name__, message, toast=toast)


def time_limit(name: str, seconds: float, advice: str) -> Failure:
    fact = f"ran past its {seconds:g} s time limit and was stopped."
    return _make_failure("time_limit", f"{name} {fact} {advice}", f"This request {fact}")


def memory_limit(name: str, limit_mb: float, advice: str) -> Failure:
    fact = f"went over its {limit_mb:g} MB memory limit and was stopped."
    return _make_failure("memory_limit", f"{name} {fact} {advice}", f"This request {fact}")


def over_budget(name: str, budget_mb: float) -> Failure:
    return _make_failure(
        "memory_limit",
        f"{name} was stopped, as the process would have exceeded its budget of {budget_mb / 1024:g} GB, "
        "weights and other calls included. Raise it with the setting max_memory_gb.",
        "This request was stopped, as the app was running out of memory.",
    )._replace(subtype="budget")


def gpu_failed(name: str, device: str, problem: str) -> Failure:
    return busy(f"{device} is skipped for {name}: {problem}")._replace(subtype="gpu")


def container_full(name: str, limit_mb: float, free_mb: float) -> Failure:
    return _make_failure(
        "memory_limit",
        f"{name} was stopped to keep the app alive: the container had {free_mb:.0f} MB of its "
        f"{limit_mb:.0f} MB of RAM left. It was the newest call of the lowest priority, and may not be the "
        "one that used the RAM. Lower GPU_DASH_MAX_CONCURRENT, or keep less in RAM.",
        "This request was stopped, as the app was running out of memory.",
    )._replace(subtype="container")


def worker_died(name: str, how: str) -> Failure:
    return _make_failure(
        "worker_died", f"The worker of {name} {how}.", "This request's worker stopped unexpectedly."
    )


def worker_ended(name: str, exit_code: int) -> Failure:
    """Return the failure for a worker that ended during a call. A signal's exit code is negative."""
    if exit_code >= 0:
        return worker_died(name, f"exited with status {exit_code}")._replace(cause="exited")
    how = f"was ended by signal {-exit_code} ({signal.strsignal(-exit_code)})"
    return worker_died(name, how)._replace(cause=_CAUSE_OF_SIGNAL.get(-exit_code, "killed"))


def busy(message: str) -> Failure:
    return _make_failure(
        "busy", message, "The app has no room for this request right now. Try again in a moment."
    )


def cancelled(name: str, why: str) -> Failure:
    return _make_failure("cancelled", f"{name} was cancelled: {why}.", "This request was cancelled.")


def unpicklable(name: str, what: str, error: BaseException) -> Failure:
    fact = f"{what} of {name} cannot be pickled, so it cannot be sent to or from the worker process"
    return _make_failure("unpicklable", f"{fact}. {type(error).__name__}: {message_of(error)}", f"{fact}.")


def from_exception(error: BaseException, outcome: Outcome = "error") -> Failure:
    frames, causes = format_traceback(error), format_causes(error)
    return Failure(outcome, type(error).__name__, message_of(error), frames, chained_error=causes)


_OUT_OF_MEMORY = (
    "CUDA out of memory",
    "CUDA error: out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    # On a MIG slice of a GPU, torch fails this assertion while it builds the out-of-memory message.
    "NVML_SUCCESS == r",
    "DefaultCPUAllocator: can't allocate memory",
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and any(s in message_of(error) for s in _OUT_OF_MEMORY)
