"""The errors that gpu_dash raises.

GPUDashError
├── SettingsError
├── TimeLimitExceeded
├── MemoryLimitExceeded
├── ResourcesUnavailable
├── CallCancelled
├── WorkerDied
└── Unpicklable (not in `gpu_dash.__all__`: catch GPUDashError or pickle.PicklingError)
"""

from __future__ import annotations

import functools
import html
import pickle
import sys
from typing import Any


class GPUDashError(Exception):
    """The base class of every gpu_dash error."""


class SettingsError(GPUDashError, ValueError):
    """A setting or a decorator option has a value that cannot work."""


class TimeLimitExceeded(GPUDashError):
    """The call ran past its time limit and was stopped."""


class MemoryLimitExceeded(GPUDashError):
    """The call went over its memory limit and was stopped."""


class ResourcesUnavailable(GPUDashError):
    """No slot or memory became free while the call was queued, or it needs more than the device has."""


class CallCancelled(GPUDashError):
    """The call was cancelled before it finished."""


class WorkerDied(GPUDashError):
    """The process that ran the call ended without a result."""


class Unpicklable(GPUDashError, pickle.PicklingError):
    """An argument or result cannot be pickled, so it cannot be sent to or from a worker process."""


def make_user_error(kind: type[GPUDashError], message: str, title: str, toast: str) -> GPUDashError:
    """Build an error that shows `message` in the log and, in a Gradio app, `toast` to the visitor.

    Gradio shows visitors only the text of a `gr.Error`. So once Gradio is imported, the error is also a
    `gr.Error`.
    """
    gradio_error = getattr(sys.modules.get("gradio"), "Error", None)
    if gradio_error is None:
        return kind(message)
    error = _gradio_subclass(kind, gradio_error)(message)  # type: ignore[arg-type]
    # Escape the toast, because Gradio renders it as HTML. Hide the traceback, which would show only
    # gpu_dash's frames.
    vars(error).update(message=html.escape(toast, quote=False), title=title, print_exception=False)
    return error


@functools.cache
def _gradio_subclass(kind: type[GPUDashError], gradio_error: type) -> type[GPUDashError]:
    """Return a picklable subclass of both `kind` and `gr.Error`."""

    def reduce(self: Any) -> tuple[Any, ...]:
        return make_user_error, (kind, str(self), self.title, html.unescape(self.message))

    attributes = {"__module__": kind.__module__, "__str__": Exception.__str__, "__reduce__": reduce}
    return type(kind.__name__, (kind, gradio_error), attributes)
