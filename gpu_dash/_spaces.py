"""Everything that the library knows about the insides of `spaces`.

tests/test_private_names.py fails when one of these names moves. At run time a missing name costs the one
feature that needs it, with a warning.
"""

from __future__ import annotations

import importlib
import pickle
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from . import environment
from ._optional import private_name
from .records import Outcome


def load() -> None:
    importlib.import_module("spaces")


def gpu(function: Callable[..., Any], duration: Callable[..., int | None], size: str | None) -> Any:
    import spaces

    # Older releases take no size.
    return spaces.GPU(function, duration=duration, **({} if size is None else {"size": size}))


def exempt_from_auto_wrap(function: Callable[..., Any]) -> None:
    """With SPACES_GRADIO_AUTO_WRAP, Gradio passes every handler to `spaces.GPU`, ours too."""
    if environment.is_zerogpu() and private_name("spaces.gradio", "gradio_auto_wrap_enabled", "auto-wrap"):
        cache = private_name("spaces.zero.decorator", "decorated_cache", "keeping clear of auto-wrap")
        if cache is not None:
            cache[function] = function


def default_size() -> str | None:
    default = private_name("spaces.zero", "default_gpu_size", "the default size in records")
    return None if default is None else default() or "large"


def requested_seconds(duration_s: int | None, size: str | None) -> int | None:
    """What the scheduler is asked for: the client has a default, and scales it by the card."""
    scale = private_name("spaces.zero.client", "get_duration_seconds", "requested_s in records")
    if scale is None:
        return None
    seconds: int = round(scale(None if duration_s is None else timedelta(seconds=duration_s), size))
    return seconds


_REFUSALS: tuple[tuple[str, Outcome], ...] = (
    # The first match wins: a queue timeout without a visitor token carries the quota title.
    ("No GPU was available", "no_gpu"),
    ("ZeroGPU quota exceeded", "quota_exceeded"),
    ("ZeroGPU pending credits exceeded", "quota_exceeded"),
    ("ZeroGPU illegal duration", "illegal_duration"),
    ("GPU task aborted", "worker_died"),
    ("Connection closed by visitor", "cancelled"),
)


def outcome_of(error: Exception) -> Outcome:
    """Name an error of the client's, which tells its refusals apart only by title and text."""
    text = f"{getattr(error, 'title', '')} {getattr(error, 'message', error)}"
    return next((outcome for mark, outcome in _REFUSALS if mark in text), "error")


def quiet_error() -> Exception:
    """What a worker raises to be retired without a traceback in the log."""
    import gradio

    error: Exception = gradio.Error("The worker was retired.", print_exception=False)
    return error


def sendable(error: BaseException) -> Exception:
    """The form in which a worker can raise `error` and have `spaces` deliver it."""
    import gradio

    if not isinstance(error, Exception):
        # A BaseException would end a stream as a success. Only the class name crosses anyway.
        stand_in: Exception = type(type(error).__name__, (Exception,), {})()
        return stand_in.with_traceback(error.__traceback__)
    if isinstance(error, gradio.Error):
        try:
            pickle.loads(pickle.dumps(error))
        except Exception:  # The client would hang on it, with the GPU held.
            plain: Exception = gradio.Error(str(error.message), error.duration, error.visible, error.title)
            return plain.with_traceback(error.__traceback__)
    return error
