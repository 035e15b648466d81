"""Serializes the arguments, results and errors that go to and from a worker.

`spaces` hangs, with the GPU still held, if a value fails to unpickle or if the worker is killed while it
sends a value. So values are pickled here, and a large pickle goes in a temporary file. The pipe then carries
only messages that are short enough to be written atomically.
"""

from __future__ import annotations

import contextlib
import glob
import io
import os
import pickle
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

from ...compat import gradio_internals
from ...core import tracebacks

_ATOMIC_BYTES = 2048
"""A pipe writes up to 4,096 bytes atomically. The rest is left for what `spaces` adds to the message."""

Payload = bytes | str
"""A pickle, or the path of a file that holds one."""
Reducer = Callable[[object], Any]


def dumps(value: object, reducer: Reducer | None = None) -> bytes:
    gradio_internals.make_progress_picklable()
    if reducer is None:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    data = io.BytesIO()
    _Pickler(data, reducer).dump(value)
    return data.getvalue()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, reducer: Reducer) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._reducer = reducer

    def reducer_override(self, value: object) -> Any:
        return self._reducer(value)


def dumps_error(error: BaseException) -> bytes:
    """Pickle as much of an exception as will unpickle, so that `except` clauses and toasts still work.

    An exception whose constructor takes custom arguments is rebuilt without calling the constructor. If its
    class cannot be imported, the nearest importable base class is used.
    """
    kinds = [kind for kind in type(error).__mro__ if issubclass(kind, Exception) and kind is not Exception]
    for form in (error, *(_Rebuilt(kind, error) for kind in kinds)):
        with contextlib.suppress(BaseException):  # A `__reduce__` can raise anything.
            copy = pickle.loads(data := dumps(form))
            if isinstance(copy, BaseException) and _text_of(copy) == _text_of(error):
                return data
    return dumps(RuntimeError(f"{type(error).__name__}: {tracebacks.message_of(error)}"))


def loads_error(data: bytes, text: str) -> BaseException:
    """Return the pickled exception, or a RuntimeError of this text if it does not unpickle here."""
    with contextlib.suppress(Exception, SystemExit):  # Its module may be one that only the worker can import.
        if isinstance(error := pickle.loads(data), BaseException):
            return error
    return RuntimeError(text)


def _text_of(error: BaseException) -> str | None:
    with contextlib.suppress(Exception):
        return str(error)
    return None


class _Rebuilt(NamedTuple):
    """Unpickles as an exception of class `kind` with the state of `error`, without calling `__init__`."""

    kind: type[Exception]
    error: BaseException

    def __reduce_ex__(self, protocol: object) -> Any:
        return _rebuild, (self.kind, self.error.args, vars(self.error))


def _rebuild(kind: type[Exception], args: tuple[Any, ...], attributes: dict[str, Any]) -> Exception:
    error = kind.__new__(kind, *args)
    vars(error).update(attributes)
    return error


def pack(data: bytes, call_id: str) -> Payload:
    """Return a small pickle as it is. Write a large one to a temporary file, and return the path."""
    if len(data) <= _ATOMIC_BYTES:
        return data
    try:
        return write(data, call_id)
    except OSError:  # A full disk must not fail the call, so send the pickle through the pipe.
        return data


def write(data: bytes, call_id: str) -> str:
    """Write a new file that belongs to this call, and return its path."""
    descriptor, path = tempfile.mkstemp(prefix=_prefix(call_id))
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
    except OSError:
        discard(path)
        raise
    return path


def path_of(call_id: str, name: str) -> str:
    """Return the path for a named temporary file of this call. `remove_files` removes it too."""
    return os.path.join(tempfile.gettempdir(), _prefix(call_id) + name)


def unpack(payload: Payload) -> Any:
    if isinstance(payload, bytes):
        return pickle.loads(payload)
    with open(payload, "rb") as file:
        os.unlink(payload)
        return pickle.load(file)


def discard(payload: Payload | None) -> None:
    if isinstance(payload, str):
        with contextlib.suppress(OSError):
            os.unlink(payload)


def remove_files(call_id: str) -> None:
    """Remove the temporary files that are left by a call that ended early."""
    with contextlib.suppress(OSError):
        for path in glob.glob(os.path.join(glob.escape(tempfile.gettempdir()), _prefix(call_id) + "*")):
            discard(path)


def _prefix(call_id: str) -> str:
    return f"gpu-dash-{call_id}-"
