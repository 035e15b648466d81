"""Names the errors that the `spaces` client raises, and makes errors that it can deliver from a worker."""

from __future__ import annotations

import contextlib
import pickle
import re
import traceback
from typing import Any

from ..core.records import Outcome

_REFUSALS: tuple[tuple[str, Outcome], ...] = (
    # The first match wins, so order matters: without a visitor token, a queue timeout also has the title
    # "ZeroGPU quota exceeded".
    ("No GPU was available", "no_gpu"),
    ("ZeroGPU quota exceeded", "quota_exceeded"),
    ("ZeroGPU pending credits exceeded", "quota_exceeded"),
    ("ZeroGPU illegal duration", "illegal_duration"),
    ("GPU task aborted", "worker_died"),
    ("Connection closed by visitor", "cancelled"),
)


WORKER_ERROR_TITLE = "ZeroGPU worker error"
_TOAST_OPTIONS = ("duration", "visible", "title")


def outcome_of(error: Exception, reached_worker: bool) -> Outcome:
    """Return the outcome for an error that the client raised. Its refusals differ only in their text.

    Until the call has `reached_worker`, none of the app's code has run, so an unknown error is blamed on
    ZeroGPU.
    """
    text = f"{getattr(error, 'title', '')} {getattr(error, 'message', error)}"
    if (refusal := next((outcome for mark, outcome in _REFUSALS if mark in text), None)) is not None:
        return refusal
    if reached_worker or isinstance(error, pickle.PicklingError):
        return "error"
    return "out_of_memory" if is_from_worker(error) and "OutOfMemoryError" in text else "platform_error"


def quota_left_s(message: str) -> float | None:
    """Return the seconds that the visitor has left, if the client's refusal gives them."""
    found = re.search(r"s requested vs\. (-?\d{1,9}(?:\.\d+)?)s left", message)
    return None if found is None else float(found[1])


def is_from_worker(error: Exception) -> bool:
    """Return whether the client raised `error` to report an exception in its worker."""
    return getattr(error, "title", None) == WORKER_ERROR_TITLE


def make_quiet_error(output: list[Any] | None = None) -> Exception:
    """Return an error that makes the client drop the worker, with no traceback in the log.

    Pass `output` if the call itself succeeded. The output travels to the parent as an attribute of the error,
    because the client keeps the attributes of a `gr.Error`.
    """
    import gradio

    error: Exception = gradio.Error("The worker was retired.", print_exception=False)
    vars(error)["gpu_dash_output"] = output
    return error


def output_of(error: Exception) -> list[Any] | None:
    """Return the output that `make_quiet_error` was given, if this is such an error."""
    return vars(error).get("gpu_dash_output")


def make_sendable(error: BaseException) -> Exception:
    """Return `error`, or a substitute for it that `spaces` can deliver from a worker.

    The client cannot deliver an error that is not an `Exception`, or that it cannot format, change or
    unpickle. It then hangs with the GPU held, or ends a stream as a success.
    """
    import gradio

    with contextlib.suppress(BaseException):  # The error's own methods can raise anything.
        traceback.format_exception(error)
        if isinstance(error, gradio.Error):
            copy = pickle.loads(pickle.dumps(error))
            error.print_exception = copy.print_exception = error.print_exception
            if not isinstance(copy, gradio.Error):
                raise TypeError
        if isinstance(error, Exception):
            return error
    # The client sends only the class name.
    substitute: Exception = type(type(error).__name__, (Exception,), {})()
    if isinstance(error, gradio.Error):
        with contextlib.suppress(BaseException):
            shown = {name: getattr(error, name) for name in _TOAST_OPTIONS if hasattr(error, name)}
            substitute = pickle.loads(
                pickle.dumps(gradio.Error(str(getattr(error, "message", error)), **shown))
            )
    return substitute.with_traceback(error.__traceback__)
