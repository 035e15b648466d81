"""The patches through which gpu_dash sees what a call prints and logs. The text still goes where it went.

The `write` method of `sys.stdout` and `sys.stderr` is wrapped, and the streams themselves are not replaced.
So a log handler that holds one of them is seen too, and code that checks their type still works.
"""

from __future__ import annotations

import contextlib
import functools
import io
import logging
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol


class Listener(Protocol):
    def on_output(self, text: str) -> None:
        """Take a piece of output. This never raises."""


listener: ContextVar[Listener | None] = ContextVar("gpu_dash_output_listener", default=None)
"""Gets what is written in the current `contextvars` context."""

_is_writing: ContextVar[bool] = ContextVar("gpu_dash_is_writing", default=False)
_last_record: ContextVar[tuple[int, float] | None] = ContextVar("gpu_dash_last_record", default=None)
_stdout: object = None
_stderr: object = None


def listen() -> None:
    """Patch the streams that are now `sys.stdout` and `sys.stderr`, unless that has been done."""
    global _stdout, _stderr
    if sys.stdout is not _stdout or sys.stderr is not _stderr:
        _stdout, _stderr = sys.stdout, sys.stderr
        for stream in (_stdout, _stderr, sys.__stdout__, sys.__stderr__):
            # There may be no stream, or one that cannot be changed.
            with contextlib.suppress(AttributeError, TypeError):
                _patch_write(stream)
        _patch_logging()


def reset_after_fork() -> None:
    """Keep a process that a call has forked from writing to the call's output, whose lock may be held."""
    listener.set(None)


def _patch_write(stream: Any) -> None:
    # A proxy with no `write` of its own may change its target, and a patch would pin it to one.
    if not hasattr(type(stream), "write") or isinstance(stream, io.StringIO) or _is_patched(stream):
        return
    original: Callable[..., Any] = stream.write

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


def _is_patched(stream: object) -> bool:
    return getattr(getattr(stream, "write", None), "__module__", None) == __name__


@functools.cache
def _patch_logging() -> None:
    """Pass on the records that go only to a file or a queue.

    A handler calls `format` only for a record that it emits. That call has returned by the time any handler
    looks at the stack for the record's source.
    """
    original = logging.Handler.format

    @functools.wraps(original)
    def format(handler: logging.Handler, record: logging.LogRecord) -> str:
        text = original(handler, record)
        if (current := listener.get()) is not None and (
            hasattr(handler, "stream") or hasattr(handler, "queue")
        ):
            with contextlib.suppress(Exception):
                if _last_record.get() != (key := (id(record), record.created)):
                    _last_record.set(key)
                    if not _reaches_console(handler, record):
                        current.on_output(f"{text}\n")
        return text

    logging.Handler.format = format  # type: ignore[method-assign,assignment]


def _reaches_console(handler: logging.Handler, record: logging.LogRecord) -> bool:
    """Return whether this handler, or another, writes the record to a patched stream."""
    handlers = [handler]
    logger: object = logging.root.manager.loggerDict.get(record.name, logging.root)
    while isinstance(logger, logging.Logger):
        handlers += logger.handlers
        logger = logger.parent if logger.propagate else None
    return any(
        record.levelno >= each.level and _is_patched(getattr(each, "stream", None)) for each in handlers
    )
