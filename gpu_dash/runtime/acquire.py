"""Implements `acquire_resources`: the `with` block counts as a call that runs on its caller's thread."""

from __future__ import annotations

import contextlib
import inspect
import math
import sys
from types import FrameType
from typing import NamedTuple

from ..config import origins
from ..core import failures
from ..core.call import Call, CallResult
from ..core.call_state import CallSpec
from ..core.context import CURRENT, GPUContext
from ..core.records import Priority
from ..limits import torch_state
from ..limits.guard import Guard
from .engine import Engine
from .lifecycle import Attempt, Lifecycle

_SUSPENDABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Allocation:
    """The context manager that `acquire_resources` returns. It can be entered once."""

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
            time_advice=origins.setting_advice(engine.settings, f"{priority}_time_limit_s"),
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
        self._lifecycle = Lifecycle(self._engine, call)
        self._wait_for_room()
        self._guard = guard = Guard(call.spec, call.status, call.fail)
        self._outer, self._modes = CURRENT.get(), torch_state.capture_modes()
        frame = _frame_of_block(sys._getframe(1))
        try:
            guard.begin(block=frame)
        except BaseException as error:
            self._end(error)
            raise
        CURRENT.set(guard.context)
        # A block in a generator or coroutine shares its thread with other code, which must not be
        # interrupted.
        if not frame.f_code.co_flags & _SUSPENDABLE:
            guard.interrupter.arm(frame)
        return guard.context

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._guard.interrupter.disarm()
        if self._guard.interrupter.was_interrupted:
            torch_state.restore_modes(self._modes)
        self._end(error)
        self._call.receive()
        self._call.take_result()

    def _end(self, error: BaseException | None) -> None:
        call, guard = self._call, self._guard
        try:
            if error is not None:
                guard.record_error(error)
        finally:
            guard.end()
            CURRENT.set(self._outer)
            # `with` raises the block's own error. A helper thread's error is raised by `take_result`.
            guard_error = guard.take_error()
            self._lifecycle.end(
                CallResult(call.status.failure(), error=None if guard_error is error else guard_error)
            )

    def _wait_for_room(self) -> None:
        """Return once the call is admitted, or raise the reason why it was not."""
        call, lifecycle, work = self._call, self._lifecycle, _WakeCaller(self._call)
        # The CPU is the last choice, and a refusal there is final. So the block waits for a CPU slot at least
        # as long as a decorated call would.
        on_cpu = Attempt(work, "cpu", max(self._wait_s, self._engine.settings.max_wait_s))
        try:
            if self._engine.gpus:
                lifecycle.begin(Attempt(work, None, self._wait_s), on_cpu if self._cpu_fallback else None)
            elif self._cpu_fallback:
                lifecycle.begin(on_cpu)
            else:
                lifecycle.on_refused(
                    failures.busy("acquire_resources found no GPU, and cpu_fallback is off.")
                )
            if call.receive() is None:
                call.take_result()
        except BaseException:
            lifecycle.abandon("its caller was interrupted")
            raise


class _WakeCaller(NamedTuple):
    """The `Work` of a `with` block. It only wakes the caller, which then runs the block itself."""

    call: Call

    def start(self, may_block: bool) -> None:
        self.call.emit(None)


def _frame_of_block(frame: FrameType) -> FrameType:
    """Return the frame that contains the `with` block, skipping the frames of any `ExitStack`."""
    while frame.f_code.co_filename == contextlib.__file__ and frame.f_back is not None:
        frame = frame.f_back
    return frame
