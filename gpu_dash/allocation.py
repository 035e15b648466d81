"""The `with` block of `acquire_resources`: a call whose function is the block, on the caller's thread."""

from __future__ import annotations

import contextlib
import inspect
import math
import sys
from collections.abc import Callable, Generator
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any

from . import failures
from .calls import Call, Ending
from .context import CURRENT, GPUContext
from .engine import Engine
from .records import Priority
from .runners.guard import Guard
from .status import Terms

_SUSPENDABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class _SafeExit:
    """An `__exit__` that no interrupt can skip.

    A pending interrupt is raised on entry to any Python function, before its first `try`. A generator
    that is resumed inside its `try` has no such gap. `max` is a C function that can feed the arguments
    of `__exit__` to one: it sends False, then each of the three, and on equal keys returns that False.
    """

    def __get__(self, allocation: Allocation | None, owner: type) -> Callable[..., Any]:
        if allocation is None:  # As ExitStack looks it up.
            return lambda allocation, *raised: allocation.__exit__(*raised)
        return partial(max, False, key=allocation._steps.send)


class Allocation:
    def __init__(
        self,
        engine: Engine,
        priority: Priority,
        memory_mb: float,
        wait_s: float,
        cpu_fallback: bool,
        timed: bool,
    ) -> None:
        terms = Terms(
            "acquire_resources",
            priority,
            "cpu",
            engine.settings._time_limit(priority) if timed else math.inf,
            memory_mb or None,
            time_advice=f"Raise it with GPU_DASH_{priority.upper()}_TIME_LIMIT_S.",
            memory_advice="Raise it with memory_required=….",
            tuning=engine.settings._tuning(on_zerogpu=False),
        )
        self._steps = _steps(engine, terms, wait_s, cpu_fallback)

    def __enter__(self) -> GPUContext:
        if inspect.getgeneratorstate(self._steps) != inspect.GEN_CREATED:
            raise RuntimeError("Each `with` block needs its own call of acquire_resources().")
        guard: Guard = next(self._steps)
        guard.interrupter.armed = _keeps_its_thread(sys._getframe(1))
        return guard.context

    if TYPE_CHECKING:

        def __exit__(self, *raised: object) -> None: ...

    else:
        __exit__ = _SafeExit()


def _steps(engine: Engine, terms: Terms, wait_s: float, cpu_fallback: bool) -> Generator[Any, Any, None]:
    call = engine.open(terms)
    _admit(engine, call, wait_s, cpu_fallback)
    guard, outer = Guard(call.terms, call.status, call.fail), CURRENT.get()
    guard.begin()
    CURRENT.set(guard.context)
    try:
        yield from guard.interrupter.disarm_on_resume(guard)
        yield 0  # Is sent the exception's type,
        if (error := (yield 0)) is not None:  # and then the exception.
            guard.note(error)
    finally:
        guard.end()
        CURRENT.set(outer)
        engine.dispatcher.release(call)
        call.settle(Ending(call.status.failure()))
    guard.take_error()  # The `with` statement raises it.
    call.receive()
    call.conclude()
    yield 0
    yield 0


def _admit(engine: Engine, call: Call, wait_s: float, cpu_fallback: bool) -> None:
    if not engine.gpus and not cpu_fallback:
        call.fail(failures.busy("acquire_resources found no GPU, and cpu_fallback is off."))

    def start() -> None:
        call.emit(None)

    def on_cpu() -> None:
        # The CPU is the last resort, so the block waits for it as a decorated call would.
        cpu_wait_s = max(wait_s, engine.settings.max_wait_s)
        engine.dispatcher.submit(call, start, devices=("cpu",), wait_s=cpu_wait_s)

    try:
        if engine.gpus:
            call.instead = on_cpu if cpu_fallback else None
            engine.placement.submit(call, start, wait_s)
        elif cpu_fallback:
            on_cpu()
        if call.receive() is None:
            call.conclude()
    except BaseException:
        call.cancel("its caller was interrupted")
        engine.dispatcher.release(call)
        raise


def _keeps_its_thread(frame: FrameType | None) -> bool:
    """A block in a generator or coroutine can hand its thread to other work, which must not be hit."""
    while frame is not None and frame.f_code.co_filename == contextlib.__file__:
        frame = frame.f_back
    return frame is not None and not frame.f_code.co_flags & _SUSPENDABLE
