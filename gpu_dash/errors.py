"""The errors that gpu_dash raises.

GPUDashError
├── SettingsError
├── TimeLimitExceeded
├── MemoryLimitExceeded
├── ResourcesUnavailable
├── CallCancelled
├── WorkerDied
└── Unpicklable (not exported: catch GPUDashError or pickle.PicklingError)
"""

from __future__ import annotations

import functools
import html
import pickle
import sys
from typing import Any


class GPUDashError(Exception):
    """The base of every error of ours."""


class SettingsError(GPUDashError, ValueError):
    """A setting or a decorator option has a value that cannot work."""


class TimeLimitExceeded(GPUDashError):
    """The call ran past its time limit and was stopped."""


class MemoryLimitExceeded(GPUDashError):
    """The call went over its memory limit and was stopped."""


class ResourcesUnavailable(GPUDashError):
    """There was no room for the call within its wait, or there never can be."""


class CallCancelled(GPUDashError):
    """The call was cancelled before it finished."""


class WorkerDied(GPUDashError):
    """The process that ran the call ended without a result."""


class Unpicklable(GPUDashError, pickle.PicklingError):
    """An argument or result cannot cross to or from a worker process."""


def visible(kind: type[GPUDashError], message: str, title: str, toast: str) -> GPUDashError:
    """Build an error that reads `message` in a log and, in a Gradio app, `toast` to the visitor.

    Gradio shows visitors nothing but a `gr.Error`, so the error is one too once Gradio is loaded.
    """
    gradio_error = getattr(sys.modules.get("gradio"), "Error", None)
    if gradio_error is None:
        return kind(message)
    error = _also(kind, gradio_error)(message)  # type: ignore[arg-type]
    # Toasts render markup. The traceback would show only our frames, so the log gets `message` alone.
    vars(error).update(message=html.escape(toast, quote=False), title=title, print_exception=False)
    return error


@functools.cache
def _also(kind: type[GPUDashError], gradio_error: type) -> type[GPUDashError]:
    def reduce(self: Any) -> tuple[Any, ...]:
        return visible, (kind, str(self), self.title, html.unescape(self.message))

    members = {"__module__": kind.__module__, "__str__": Exception.__str__, "__reduce__": reduce}
    return type(kind.__name__, (kind, gradio_error), members)
