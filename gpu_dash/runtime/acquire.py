"""The `with` block of `acquire_resources`: a call whose function is the block, on the caller's thread."""

from __future__ import annotations

import contextlib
import inspect
import math
import sys
from types import FrameType

from ..core import failures
from ..core.call import Call, CallResult
from ..core.call_state import CallSpec
from ..core.context import CURRENT, GPUContext
from ..core.records import Priority
from ..limits import torch_state
from ..limits.guard import Guard
from .engine import Engine

_SUSPENDABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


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
        spec = CallSpec(
            "acquire_resources",
            priority,
            "cpu",
            engine.settings._time_limit(priority) if timed else math.inf,
            memory_mb or None,
            time_advice=f"Raise it with GPU_DASH_{priority.upper()}_TIME_LIMIT_S.",
            memory_advice="Raise it with memory_required=….",
            tuning=engine.settings._tuning(on_zerogpu=False),
        )
        self._engine = engine
        self._spec = spec
        self._wait_s = wait_s
        self._cpu_fallback = cpu_fallback
        self._is_used = False

    def __enter__(self) -> GPUContext:
        if self._is_used:
            raise RuntimeError("Each `with` block needs its own call of acquire_resources().")
        self._is_used = True
        self._call = call = self._engine.open(self._spec)
        _admit(self._engine, call, self._wait_s, self._cpu_fallback)
        self._guard = guard = Guard(call.spec, call.status, call.fail)
        self._outer, self._modes = CURRENT.get(), torch_state.capture()
        frame = _frame_of_block(sys._getframe(1))
        try:
            guard.begin(block=frame)
        except BaseException as error:
            self._end(error)
            raise
        CURRENT.set(guard.context)
        # A block in a generator or coroutine can hand its thread to other work, which must not be hit.
        if not frame.f_code.co_flags & _SUSPENDABLE:
            guard.interrupter.arm(frame)
        return guard.context

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._guard.interrupter.disarm()
        if self._guard.interrupter.has_struck:
            torch_state.restore(self._modes)
        self._end(error)
        self._call.receive()
        self._call.conclude()

    def _end(self, error: BaseException | None) -> None:
        call, guard = self._call, self._guard
        try:
            if error is not None:
                guard.note(error)
        finally:
            guard.end()
            CURRENT.set(self._outer)
            self._engine.dispatcher.release(call)
            own = guard.take_error()  # The `with` statement raises it, unless it was a helper thread's.
            call.settle(CallResult(call.status.failure(), error=None if own is error else own))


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


def _frame_of_block(frame: FrameType) -> FrameType:
    """The frame that holds the block, past any `ExitStack`."""
    while frame.f_code.co_filename == contextlib.__file__ and frame.f_back is not None:
        frame = frame.f_back
    return frame
