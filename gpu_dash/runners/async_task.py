"""Runs an `async` function on its caller's event loop, where the objects that it awaits belong.

The function is stopped in one of two ways. If it is suspended at an `await`, its task is cancelled. If it is
computing, its thread is interrupted. Interrupts are allowed only during the function's own steps, since other
tasks share the thread.
"""

from __future__ import annotations

import asyncio
import contextlib
import threading
import types
from collections.abc import Generator
from types import FrameType
from typing import Any

from .. import profiling
from ..core import clock, failures, thread_stacks
from ..core.call import CallResult
from ..core.call_state import CallSpec
from ..core.context import CURRENT
from ..core.mailbox import Mailbox
from ..core.signature import UserFunction
from ..limits import torch_state, watchdog
from ..limits.guard import Guard
from ..limits.interrupt import RESEND_S, Interrupt, Interrupter
from .base import Job, Work


class AsyncTaskRunner:
    def __init__(self, function: UserFunction) -> None:
        self._function = function

    def prepare(self, job: Job) -> Work:
        return _AwaitedCall(self._function, job)


class _AwaitedCall:
    """Runs one async call in its own task, so the caller can return even if the function ignores a cancel."""

    def __init__(self, function: UserFunction, job: Job) -> None:
        self._function = function
        self._job = job
        self._admitted = False
        self._has_ended = False
        self._admitting = threading.Lock()
        """Makes sure that exactly one of `start` and `_end` reports the end of the work."""
        self._admission: Mailbox[None] = Mailbox()
        self._guard: Guard | None = None
        self._task = asyncio.get_running_loop().create_task(self._run())
        self._task.add_done_callback(self._end)
        watchdog.watch(self._check)

    def start(self, may_block: bool) -> None:
        with self._admitting:
            self._admitted = not self._has_ended
        if self._admitted:
            self._admission.put(None)
        else:  # The call was cancelled while it was queued, so it already has its result.
            self._job.on_end(CallResult())

    def _check(self, now: float) -> float:
        """End the call if its event loop has closed, and wake its task if it will never be admitted."""
        call = self._job.call
        if self._task.get_loop().is_closed():
            if self._guard is not None:
                self._guard.end()
            self._end(self._task)
        elif not self._admitted and (call.has_result or call.fallback_reason):
            self._admission.put(None)
        return watchdog.SLOW_TICK_S

    async def _run(self) -> None:
        await self._admission.wait_for_item()
        if not self._admitted:
            return
        job, function = self._job, self._function
        interrupter = _TaskInterrupter(self._task, job.call.spec)
        self._guard = guard = Guard(job.call.spec, job.call.status, job.call.fail, interrupter)
        CURRENT.set(guard.context)
        modes = torch_state.capture_modes()
        try:
            guard.begin(function.streams)
            if not job.call.has_result:
                running = interrupter.running = function.bind(job.args, job.kwargs, guard.context)()
                profiling.follow(running)
                if function.streams:
                    await self._stream(running, guard, interrupter)
                else:
                    guard.value = await interrupter.await_armed(running)
        except GeneratorExit:
            raise  # The coroutine is being garbage-collected after its loop was closed.
        except KeyboardInterrupt as error:
            stop = failures.cancelled(job.call.spec.name, "its caller was interrupted")
            job.call.set_result(CallResult(stop._replace(toast=None), error=error))
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError) and not job.call.status.stopping:
                job.call.cancel("its task was cancelled")
            guard.record_error(error)
        if interrupter.was_interrupted:
            torch_state.restore_modes(modes)
        guard.end()

    async def _stream(self, items: Any, guard: Guard, interrupter: _TaskInterrupter) -> None:
        call = self._job.call
        try:
            while not call.status.stopping:
                call.emit(await interrupter.await_armed(items.asend(None)))
                await call.resume.wait_for_item()
                call.resume.get()
        except StopAsyncIteration:
            pass
        finally:
            guard.before_closing()
            await interrupter.await_armed(items.aclose())

    def _end(self, task: asyncio.Task[None]) -> None:
        watchdog.unwatch(self._check)
        call, guard, self._guard = self._job.call, self._guard, None
        if call.fallback_reason:
            return
        if task.cancelled() or not task.done():
            call.cancel("its event loop was stopped")
        # An exception here comes from gpu_dash itself, since `_run` catches the function's errors.
        elif (error := task.exception()) is not None:
            call.set_result(CallResult.from_error(error))
            if guard is not None:
                guard.end()
        with self._admitting:
            self._has_ended = True
        if self._admitted:
            result = (
                CallResult()
                if guard is None
                else CallResult(call.status.failure(), guard.take_value(), guard.take_error())
            )
            self._job.on_end(result)


class _TaskInterrupter(Interrupter):
    """Interrupts a coroutine while it runs, and cancels its task while it is suspended."""

    def __init__(self, task: asyncio.Task[None], spec: CallSpec) -> None:
        super().__init__()
        self._spec = spec
        self.running: Any = None
        self._task = task

    def send(self) -> None:
        if self.armed:
            super().send()
        elif (now := clock.now()) >= self._resend_at and not self._delay.applies(self.frames(), now):
            self._resend_at = now + RESEND_S
            with contextlib.suppress(RuntimeError):  # Its loop has been closed.
                self._task.get_loop().call_soon_threadsafe(self._task.cancel)

    def cpu_s(self) -> float | None:
        # While the coroutine is suspended, the thread's CPU time belongs to other tasks.
        return super().cpu_s() if self.armed else 0.0

    def frames(self) -> list[FrameType]:
        return super().frames() if self.armed else thread_stacks.suspended_frames(self.running)

    @types.coroutine
    def await_armed(self, steps: Any) -> Generator[Any, Any, Any]:
        """Await `steps`, and allow interrupts only while its own code is running."""
        step, value = steps.send, None
        while True:
            try:
                # Enter autocast for each step, so that it does not affect other tasks on this thread.
                with torch_state.autocast(self._spec):
                    awaited = self.run(step, value)
            except StopIteration as end:
                return end.value
            except Interrupt:
                # If the interrupt was raised just outside the function, its `finally` blocks still have to
                # run.
                with contextlib.suppress(BaseException):
                    self.run(steps.close)
                raise
            try:
                step, value = steps.send, (yield awaited)
            except BaseException as error:
                step, value = steps.throw, error
