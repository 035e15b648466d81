"""The patches through which gpu_dash sees what a call prints and logs. The text still goes where it went.

The `write` method of `sys.stdout` and `sys.stderr` is wrapped, and the streams themselves are not replaced.
So a log handler that holds one of them is seen too, and code that checks their type still works.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol


class Listener(Protocol):
    writes: int
    """How many times `on_output` has been called."""

    def on_output(self, text: str) -> None:
        """Take a piece of output. This never raises."""


listener: ContextVar[Listener | None] = ContextVar("gpu_dash_output_listener", default=None)
"""Gets what is written in the current `contextvars` context."""

_is_writing: ContextVar[bool] = ContextVar("gpu_dash_is_writing", default=False)
_stdout: object = None
_stderr: object = None
_formatter = logging.Formatter(logging.BASIC_FORMAT)


def listen() -> None:
    """Patch the streams that are now `sys.stdout` and `sys.stderr`, unless that has been done."""
    global _stdout, _stderr
    if sys.stdout is not _stdout or sys.stderr is not _stderr:
        _stdout, _stderr = sys.stdout, sys.stderr
        for stream in (_stdout, _stderr):
            with contextlib.suppress(
                AttributeError, TypeError
            ):  # There is no stream, or it cannot be changed.
                _patch_write(stream)
        _patch_logging()


def reset_after_fork() -> None:
    """Keep a process that a call has forked from writing to the call's output, whose lock may be held."""
    listener.set(None)


def _patch_write(stream: Any) -> None:
    original: Callable[..., Any] = stream.write
    if getattr(original, "__module__", None) == __name__:
        return

    def write(text: Any, *args: Any, **kwargs: Any) -> Any:
        if (current := listener.get()) is None or not isinstance(text, str) or _is_writing.get():
            return original(text, *args, **kwargs)
        current.on_output(text)
        _is_writing.set(True)  # This stream may pass the text on to another patched one.
        try:
            return original(text, *args, **kwargs)
        finally:
            _is_writing.set(False)

    stream.write = write


@functools.cache
def _patch_logging() -> None:
    original = logging.Logger.callHandlers

    @functools.wraps(original)
    def call_handlers(logger: logging.Logger, record: logging.LogRecord) -> None:
        current = listener.get()
        writes = current and current.writes
        original(logger, record)
        if current is not None and current.writes == writes:  # No handler wrote to stdout or stderr.
            with contextlib.suppress(Exception):
                current.on_output(f"{_formatter.format(record)}\n")

    logging.Logger.callHandlers = call_handlers  # type: ignore[method-assign,assignment]
