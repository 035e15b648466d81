"""Tracks the threads that a call starts, and stops those that generate tokens when the call is stopped.

A thread counts as generating if its target is `generate`, or if it is given a streamer, such as transformers'
`TextIteratorStreamer`. Any other thread may be meant to outlive the call, such as a server or an upload, so
it is left to run.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from types import FunctionType
from typing import Any

from ..compat import threading_internals
from ..core import thread_stacks, tracebacks
from ..core.source_files import is_app_file
from . import watchdog
from .interrupt import Interrupt, Interrupter

log = logging.getLogger("gpu_dash")

_CURRENT: ContextVar[HelperThreads | None] = ContextVar("gpu_dash_helper_threads", default=None)


class _Helper:
    """What is known about one thread that a call has started."""

    def __init__(self, thread: threading.Thread) -> None:
        self.interrupter: Interrupter | None = None
        target = threading_internals.target_of(thread)
        given = [*vars(thread).values(), *_bound_values(target)]
        self.streamers = _streamers_in(given)
        self.started_by = _apps_current_line() if self.streamers else None
        self.generates = bool(self.streamers) or "generate" in _names_of(target)

    def end_streamers(self) -> None:
        for streamer in self.streamers:
            with contextlib.suppress(Exception):
                streamer.end()


class HelperThreads:
    """The threads that one call starts, directly or through other threads."""

    def __init__(self, call_interrupter: Interrupter) -> None:
        self.error: BaseException | None = None
        """The exception of a thread that was writing to a streamer. It becomes the call's error."""
        self.error_started_by: str | None = None
        """The app's line that started that thread, as in a traceback. The thread's own traceback lacks it."""
        self._call_interrupter = call_interrupter
        self._generating: set[_Helper] = set()
        self._call_has_ended = False
        self._outer: HelperThreads | None = None

    def begin(self) -> None:
        """From now on, attach to this call every thread that the current thread starts."""
        threading_internals.add_start_hook(_adopt_into_current_call)
        self._outer = _CURRENT.get()
        _CURRENT.set(self)

    def end(self) -> None:
        self._call_has_ended = True
        if _CURRENT.get() is self:
            _CURRENT.set(self._outer)

    def generating(self) -> list[Interrupter]:
        """Return the interrupters of the generating threads, which stop with the call."""
        return [h.interrupter for h in self._generating.copy() if h.interrupter is not None]

    def are_generating(self) -> bool:
        return bool(self._generating)

    def stop(self) -> None:
        """Make the watchdog interrupt the generating threads until they end. This returns at once."""
        if self._generating:
            watchdog.watch(self._check)
            self._check(0)

    def adopt(self, thread: threading.Thread) -> Callable[[], None]:
        """Attach a thread that is about to start to this call. Return a function that undoes this."""
        helper = _Helper(thread)
        threading_internals.wrap_run(thread, functools.partial(self._run, helper))
        if helper.generates:
            self._generating.add(helper)
            if (error := self.error) is not None:
                self.error = None
                log.warning("A thread failed to generate, and its call started another.", exc_info=error)
        return functools.partial(self._generating.discard, helper)

    def _run(self, helper: _Helper, run: Callable[[], None]) -> None:
        interrupter = Interrupter()
        interrupter.call, helper.interrupter = self._call_interrupter.call, interrupter
        _CURRENT.set(self)
        try:
            interrupter.run(run)
        except Interrupt:
            helper.end_streamers()
        except Exception as error:
            fails_call = bool(helper.streamers) and not self._call_has_ended
            if fails_call and self.error is None:
                self.error_started_by, self.error = helper.started_by, error
            helper.end_streamers()  # Without this, the call would wait for ever for the next token.
            if not fails_call:
                raise
        finally:
            self._generating.discard(helper)

    def _check(self, now: float) -> None:
        for interrupter in self.generating():
            interrupter.send()
        if not self._generating:
            watchdog.unwatch(self._check)


def _apps_current_line() -> str | None:
    frames = thread_stacks.outwards_from(sys._getframe(1))
    line = next((frame for frame in frames if is_app_file(frame.f_code.co_filename)), None)
    return line and tracebacks.format_stack([line])


def _bound_values(target: Any) -> Iterator[object]:
    """Yield the values that a `partial`, a closure or a lambda carries into the thread."""
    if isinstance(target, functools.partial):
        yield from (target.args, target.keywords, *_bound_values(target.func))
    elif isinstance(target, FunctionType):
        for cell in target.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                yield cell.cell_contents
        if target.__name__ == "<lambda>":
            yield from map(target.__globals__.get, target.__code__.co_names)


def _names_of(target: Any) -> tuple[str, ...]:
    """Return the name of a thread's target or, for a lambda, the names that it uses."""
    if isinstance(target, functools.partial):
        return _names_of(target.func)
    name = getattr(target, "__name__", "")
    return target.__code__.co_names if isinstance(target, FunctionType) and name == "<lambda>" else (name,)


def _streamers_in(values: Iterable[object]) -> list[Any]:
    """Return the streamers among these values: objects with `put` and `end`, as in transformers."""
    found = {
        id(value): value
        for value in _with_items(values)
        if callable(getattr(type(value), "put", None)) and callable(getattr(type(value), "end", None))
    }
    return list(found.values())


def _with_items(values: Iterable[object]) -> Iterator[object]:
    """Yield each value, and the items of each small dict or tuple among them."""
    for value in values:
        yield value
        if type(value) is dict and len(value) < 100:
            yield from list(value.values())
        elif type(value) is tuple and len(value) < 100:
            yield from value


def _adopt_into_current_call(thread: threading.Thread) -> Callable[[], None] | None:
    helpers = _CURRENT.get()
    if helpers is None or helpers._call_has_ended or threading_internals.serves_other_calls(thread):
        return None
    return helpers.adopt(thread)
