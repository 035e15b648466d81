"""The threads that a call starts. One that runs `generate`, or feeds a streamer, stops with the call.

Any other thread may be meant to outlive the call, such as a server or an upload, so it is left to run.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any

from . import watchdog
from .interrupt import Interrupt, Interrupter

_LOOK_FOR_S = 3.0
"""How long after a stop a thread may still begin to generate, and be stopped for it."""
_POLL_S = 0.001
_POOL_MODULES = ("concurrent.futures", "multiprocessing", "anyio")

_OF_CALL: ContextVar[HelperThreads | None] = ContextVar("gpu_dash_helper_threads", default=None)


class _Helper:
    def __init__(self, thread: threading.Thread) -> None:
        self.interrupter: Interrupter | None = None
        self.streamers = _streamers_in([getattr(thread, name, None) for name in ("_args", "_kwargs")])
        target = getattr(thread, "_target", None)
        self.generates = bool(self.streamers) or getattr(target, "__name__", "") == "generate"

    def inspect(self, frames: Iterable[FrameType]) -> None:
        """Look for `generate` and its streamer on the stack, as a lambda hides both from the arguments."""
        for frame in frames:
            self.streamers = self.streamers or _streamers_in(list(frame.f_locals.values()))
            self.generates = self.generates or bool(self.streamers) or frame.f_code.co_name == "generate"

    def end_streamers(self) -> None:
        for streamer in self.streamers:
            with contextlib.suppress(Exception):
                streamer.end()


class HelperThreads:
    """The running threads of one call, and those that they have started."""

    def __init__(self, of_call: Interrupter) -> None:
        self.error: BaseException | None = None
        """What a thread raised while it fed a streamer. It becomes the call's error."""
        self._of_call = of_call
        self._running: set[_Helper] = set()
        self._stopped_at: float | None = None
        self._call_has_ended = False
        self._outer: HelperThreads | None = None

    def begin(self) -> None:
        """Adopt the threads that this thread starts from now on."""
        _patch_thread_start()
        self._outer = _OF_CALL.get()
        _OF_CALL.set(self)

    def end(self) -> None:
        self._call_has_ended = True
        if _OF_CALL.get() is self:
            _OF_CALL.set(self._outer)

    def interrupters(self) -> list[Interrupter]:
        return [helper.interrupter for helper in self._running.copy() if helper.interrupter is not None]

    def generating(self) -> list[Interrupter]:
        """The interrupters of the threads that stop with the call."""
        found = []
        for helper in self._running.copy():
            if (interrupter := helper.interrupter) is not None:
                if not helper.streamers:
                    helper.inspect(interrupter.frames())
                if helper.generates:
                    found.append(interrupter)
        return found

    def stop(self) -> None:
        """Interrupt the threads that generate, until they have ended. This does not wait."""
        if self._running and self._stopped_at is None:
            self._stopped_at = time.monotonic()
            watchdog.watch(self._check)
            self._check(self._stopped_at)

    def wait(self) -> None:
        """Wait until the threads that `stop` interrupts have ended, and with them their use of the GPU."""
        while any(helper.generates for helper in self._running.copy()):
            time.sleep(_POLL_S)

    def adopt(self, thread: threading.Thread) -> Callable[[], None]:
        """Make a thread that is about to start one of the call's. Returns the step that undoes that."""
        helper, run, was_replaced = _Helper(thread), thread.run, "run" in vars(thread)

        def run_for_the_call() -> None:
            if not was_replaced:
                vars(thread).pop("run", None)  # It would keep the thread and its arguments in a cycle.
            self._run(helper, run)

        thread.run = run_for_the_call  # type: ignore[method-assign]
        self._running.add(helper)
        return functools.partial(self._running.discard, helper)

    def _run(self, helper: _Helper, run: Callable[[], None]) -> None:
        interrupter = Interrupter()
        interrupter.call, helper.interrupter = self._of_call.call, interrupter
        _OF_CALL.set(self)
        try:
            interrupter.run(run)
        except Interrupt:
            helper.end_streamers()
        except Exception as error:
            helper.inspect(frame for frame, _ in traceback.walk_tb(error.__traceback__))
            is_the_calls = bool(helper.streamers) and not self._call_has_ended
            if is_the_calls:
                self.error = self.error or error
            helper.end_streamers()  # Or the call would wait for the next token for ever.
            if not is_the_calls:
                raise
        finally:
            self._running.discard(helper)

    def _check(self, now: float) -> None:
        generating = self.generating()
        for interrupter in generating:
            interrupter.send()
        if not self._running or (not generating and now > (self._stopped_at or 0) + _LOOK_FOR_S):
            watchdog.unwatch(self._check)


def _streamers_in(values: Iterable[object]) -> list[Any]:
    """transformers' streamers, and whatever else has their two methods, among arguments or locals."""
    found = {
        id(value): value
        for value in _with_members(values)
        if callable(getattr(type(value), "put", None)) and callable(getattr(type(value), "end", None))
    }
    return list(found.values())


def _with_members(values: Iterable[object]) -> Iterator[object]:
    for value in values:
        yield value
        if type(value) is dict and len(value) < 100:
            yield from list(value.values())
        elif type(value) is tuple and len(value) < 100:
            yield from value


def _serves_other_calls(thread: threading.Thread) -> bool:
    module = getattr(getattr(thread, "_target", None) or type(thread), "__module__", "")
    return str(module).startswith(_POOL_MODULES) or thread.name.startswith("gpu-dash-")


@functools.cache
def _patch_thread_start() -> None:
    start_thread = threading.Thread.start

    @functools.wraps(start_thread)
    def start(thread: threading.Thread) -> None:
        helpers = _OF_CALL.get()
        if helpers is None or helpers._call_has_ended or _serves_other_calls(thread):
            return start_thread(thread)
        undo = helpers.adopt(thread)
        try:
            return start_thread(thread)
        except BaseException:
            undo()
            raise

    threading.Thread.start = start  # type: ignore[method-assign,assignment]
