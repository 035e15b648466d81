"""Enforces the time and memory limits of one running function, on a thread or inside a worker."""

from __future__ import annotations

import logging
import math
import sys
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from types import FrameType
from typing import Any

import psutil

from ..core import clock, environment, failures, tracebacks
from ..core.call_state import CallSpec, Status, Tuning
from ..core.context import GPUContext
from ..core.failures import Failure
from ..core.text import clip
from ..devices import block_owners, cuda_meter, retained_memory
from ..emulator import lacks
from ..profiling import Profiler, follow, vram
from . import descendants, torch_state, watchdog
from .helper_threads import HelperThreads
from .interrupt import Interrupt, Interrupter
from .memory_limits import MemoryLimit, RamLimit, VramLimit
from .stuck_calls import StuckTimer
from .subprocesses import Subprocesses

CLOSE_GRACE_S = 0.25
"""How long a cancelled stream gets to reach a `yield`, where it can be closed without an interrupt."""

_SUBPROCESS_POLL_S = 0.2
"""How often to look for subprocesses to kill, since a stopped call may start to wait for a new subprocess."""
_FAST_CHECKS_S = 1.0
"""After a call is told to stop, the watchdog checks it often for this many seconds, and then seldom."""
_POLL_S = 0.001
_DEFAULT_TUNING = Tuning()

log = logging.getLogger("gpu_dash")


class Guard:
    """Runs one function under its limits, and writes any failure to `status`.

    Create the `Guard` on the thread that runs the function. A watchdog thread calls `on_breach` as soon as a
    limit is exceeded, while the function may still be running. An `isolated` call has its own process, so the
    operating system can also be told to refuse allocations of RAM far over the limit.
    """

    def __init__(
        self,
        spec: CallSpec,
        status: Status,
        on_breach: Callable[[Failure], object] | None = None,
        interrupter: Interrupter | None = None,
        isolated: bool = False,
    ) -> None:
        self.context = GPUContext(spec, status, lambda: cuda_meter.count_calls(spec.device) <= 1)
        self.interrupter = interrupter or Interrupter()
        self.helpers = HelperThreads(self.interrupter)
        self.value: Any = None
        self._subprocesses = Subprocesses()
        self._profiler = Profiler(status, self.interrupter.running_frames, self.interrupter.cpu_s)
        self._on_gpu: vram.Watched | None = None
        self._error: BaseException | None = None
        self._spec = spec
        self._status = status
        self._on_breach = on_breach
        self._isolated = isolated
        self._failure_lock = threading.Lock()
        self._interrupt_lock = threading.RLock()
        self._memory_lock = threading.Lock()
        """Held while memory is read. The deadline check never takes it, so a slow read cannot delay it."""
        self._memory: MemoryLimit | None = None
        self._deadline = self._grace_s = self._next_subprocess_poll = 0.0
        self._stuck_timer: StuckTimer | None = None
        self._ended = False

    def run(self, function: Callable[[], Any], streams: bool) -> Iterator[Any]:
        """Run `function` under the limits, yielding its items if it streams. Never raises."""
        try:
            self.begin(streams)
            if self._status.stopping:
                return
            with torch_state.autocast(self._spec):
                if streams:
                    yield from self._stream(self.interrupter.run(function))
                else:
                    self.value = self.interrupter.run(function)
        except BaseException as error:
            self.record_error(error)
        finally:
            self.end()

    def _stream(self, items: Generator[Any, None, Any]) -> Iterator[Any]:
        follow(items)
        try:
            while not self._status.stopping:
                item = self.interrupter.run(next, items)
                if not self._status.stopping:
                    yield item
        except StopIteration as end:
            self.value = end.value
        finally:
            self.before_closing()
            self.interrupter.run(items.close)

    def begin(self, streams: bool = False, block: FrameType | None = None) -> None:
        """Start the limits. For a `with` block, `block` is the frame that it runs in."""
        self._grace_s = CLOSE_GRACE_S if streams else 0.0
        spec = self._spec
        tuning = spec.tuning or _DEFAULT_TUNING
        torch_state.set_tensor_cores(tuning.tensor_cores)
        try:
            self._memory = self._limit_memory(block)
        except Exception:
            log.exception("%s runs without a memory limit, as its memory cannot be measured.", spec.name)
        self.helpers.begin()
        self._subprocesses.begin()
        self._status.started_at = now = clock.now()
        self._deadline = now + spec.time_limit
        watchdog.watch(self._check_time)
        watchdog.meters.watch(self._check_memory)
        if tuning.profile:
            self.context._change_phase = self._profiler.change_phase
            self._profiler.begin(self._on_gpu, block)

    def record_error(self, error: BaseException) -> None:
        """Record an exception that the function raised as the call's failure, unless the call is stopping."""
        if isinstance(error, Exception) and self.helpers.error is not None:
            # The helper thread failed first, and that ended the function's stream early.
            error = self.helpers.error
        failure = None if isinstance(error, Interrupt) or self._status.stopping else self._failure_for(error)
        failure = failure and self._profiler.with_memory_cause(failure)
        if failure and error is self.helpers.error and self.helpers.error_started_by:
            failure = failure._replace(traceback=f"{self.helpers.error_started_by}\n{failure.traceback}")
        with self._failure_lock:
            if failure is None or self._status.stopping:
                failure = None
            else:
                self._error = error if failure.toast is None else None
                self._status.fail(failure, clock.now())
        self._sample_now()
        if failure is None or failure.outcome != "error":
            # The frames' locals would keep the call's memory allocated.
            traceback.clear_frames(error.__traceback__)

    def end(self) -> None:
        """Check the limits one last time, record any failure, and remove the limits."""
        if self._ended:
            return
        status, now = self._status, clock.now()
        self.helpers.end()
        try:
            if self.helpers.error is not None:
                self.record_error(self.helpers.error)
            self._check_at_end(now)
            if status.stopping:
                self.helpers.stop()
        finally:
            self._ended, self.helpers.error = True, None
            watchdog.unwatch(self._check_time)
            status.ended_at = now
            self._lift_memory_limit()
            self._profiler.end()
            # Wait for any interrupt in progress. Its watchdog may hold a reference to a `Popen`, and the
            # subprocess would be kept as if the app still used it.
            with self._interrupt_lock:
                self._subprocesses.end()

    def wait_for_helpers(self) -> None:
        """After `end`, wait for the stopped helper threads to exit, since they still use the GPU."""
        while self.helpers.are_generating():
            self._mark_if_stuck(clock.now())
            time.sleep(_POLL_S if self._status.stuck_at is None else watchdog.SLOW_TICK_S)

    def before_closing(self) -> None:
        """Kill the subprocesses that a stopped stream waits for.

        Call this before the stream is closed, while its variables still refer to its subprocesses.
        """
        if self._status.stopping:
            descendants.kill_with_descendants(self._subprocesses.waited_for(self.interrupter))

    def take_value(self) -> Any:
        """Return the function's value, and drop this object's reference to it.

        The watchdog holds this `Guard` a little longer, which would keep the value's memory from being freed.
        """
        value, self.value = self.value, None
        return value

    def take_error(self) -> BaseException | None:
        """Return the function's exception, and drop this object's reference to it.

        The traceback refers to this `Guard`. That reference cycle would keep the call's memory allocated.
        """
        error, self._error = self._error, None
        return error

    def _limit_memory(self, block: FrameType | None) -> MemoryLimit:
        spec, index = self._spec, self.context.device_id
        if index is None or environment.has_fake_gpu():
            return RamLimit(spec, self._status, self._isolated)
        self.interrupter.call, tag = block_owners.tagged_call()
        tags = (tag,) if block is None else (tag, block_owners.tag_of_block(block))
        self._on_gpu = vram.Watched(index, tags, spec.memory_mb)
        return VramLimit(spec, self._status, index, tags, self._isolated, self._working_threads)

    def _working_threads(self) -> list[Interrupter]:
        return self.helpers.generating() or [self.interrupter]

    def _check_at_end(self, now: float) -> None:
        """Fail a finished call if it is over a limit, or if it called `mark_failed`."""
        if now < self._deadline:
            # The call finished in time, however long the last memory reading takes.
            self._deadline = math.inf
        self._sample_now()
        memory, marked = self._memory, self.context._marked_failed
        if memory is not None and memory.is_over():
            failure = memory.exceeded()
        elif now >= self._deadline:
            failure = self._time_limit_failure()
        elif marked is not None:
            failure = Failure("error", "mark_failed", clip(marked))
            failure = self._blame_memory_limit(failure, None, keeps_error=True) or failure
        else:
            return
        failure = self._profiler.with_memory_cause(failure)
        with self._failure_lock:
            if not self._status.stopping:
                self._status.fail(failure, now)

    def _check_time(self, now: float) -> float:
        """Stop the call at its deadline, and keep interrupting it.

        Return the seconds until the next check.
        """
        status = self._status
        if self._ended:
            return math.inf
        if not status.stopping:
            if now < self._deadline:
                return self._deadline - now
            self._stop(self._time_limit_failure(), now)
        elif now >= (status.cancelled_at or 0) + self._grace_s:
            self._interrupt(now)
        if now < (status.failed_at or status.cancelled_at or now) + _FAST_CHECKS_S:
            return 0
        self._mark_if_stuck(now)
        return math.inf

    def _mark_if_stuck(self, now: float) -> None:
        status = self._status
        self._stuck_timer = self._stuck_timer or StuckTimer(status.failed_at or status.cancelled_at or now)
        threads = self.helpers.generating() + ([] if self._ended else [self.interrupter])
        if status.stuck_at is None and self._stuck_timer.is_stuck(threads, now):
            status.stuck_at = now

    def _check_memory(self, now: float) -> float:
        if self._status.stuck_at is not None:
            # If a stuck call stayed measured, every later call would count as overlapping it.
            self._lift_memory_limit()
        with self._memory_lock:
            if (memory := self._memory) is None:
                return math.inf
            memory.sample()
            if self._on_gpu is not None:  # Before `must_stop`, which makes the call free its memory.
                self._profiler.on_memory_reading(memory.is_over())
            must_stop = not self._status.stopping and memory.must_stop(now)
            can_wait_s = memory.can_wait_s(now)
        if must_stop:
            self._stop(self._profiler.with_memory_cause(memory.exceeded()), now)
        return can_wait_s

    def _stop(self, failure: Failure, now: float) -> None:
        failure = failure._replace(traceback=tracebacks.format_stack(self.interrupter.frames()))
        with self._failure_lock:
            if self._status.stopping or self._ended:
                return
            self._status.fail(failure, now)
        try:
            self._interrupt(now)
        finally:
            if self._on_breach is not None:
                self._on_breach(failure)

    def _interrupt(self, now: float) -> None:
        """Interrupt the call, and kill the subprocesses that it waits for.

        The subprocesses' descendants are killed first. The interrupt can make a subprocess exit, and then the
        worker too. Descendants are found through their parents, so they could not be found after that.
        """
        if not self._interrupt_lock.acquire(blocking=False):
            return  # The other watchdog thread is already interrupting. Two threads would mix up the order.
        try:
            with descendants.killing(self._subprocesses_to_kill(now)):
                self.interrupter.send()
            self.helpers.stop()
        finally:
            self._interrupt_lock.release()

    def _subprocesses_to_kill(self, now: float) -> list[psutil.Process]:
        if now < self._next_subprocess_poll:
            return []
        self._next_subprocess_poll = now + _SUBPROCESS_POLL_S
        return self._subprocesses.waited_for(self.interrupter)

    def _time_limit_failure(self) -> Failure:
        return failures.time_limit(self._spec.name, self._spec.time_limit, self._spec.time_advice)

    def _sample_now(self) -> None:
        with self._memory_lock:
            if self._memory is not None:
                self._memory.sample(at_once=True)

    def _lift_memory_limit(self) -> None:
        watchdog.meters.unwatch(self._check_memory)
        with self._memory_lock:
            memory, self._memory = self._memory, None
        if memory is not None:
            self._status.kept_mb = retained_memory.kept_mb(self._spec.name, self._spec.device, memory.meter)
            try:
                memory.meter.close()
            except Exception:
                log.exception("The memory cap of %s could not be lifted.", self._spec.name)

    def _failure_for(self, error: BaseException) -> Failure:
        if lacks.is_emulator_limit(error):
            return lacks.as_failure(error)
        out_of_memory = error if failures.is_out_of_memory(error) else None
        failure = failures.from_exception(error, "error" if out_of_memory is None else "out_of_memory")
        # A `gr.Error` is the app's own message to the visitor, so the caller must get it unchanged.
        keeps_error = isinstance(error, getattr(sys.modules.get("gradio"), "Error", ()))
        return self._blame_memory_limit(failure, out_of_memory, keeps_error) or failure

    def _blame_memory_limit(
        self, failure: Failure, out_of_memory: BaseException | None, keeps_error: bool
    ) -> Failure | None:
        """Return a memory-limit failure in place of `failure`, if a limit refused the call an allocation."""
        try:
            refusal = None if self._memory is None else self._memory.refusal(out_of_memory)
        except Exception:  # The CUDA context has failed.
            return None
        if refusal is None:
            return None
        message = refusal.message
        if out_of_memory is None:
            message += f" After the refusal it failed with {failure.error_type}: {failure.message}"
        toast = None if keeps_error else refusal.toast
        refusal = refusal._replace(traceback=failure.traceback, chained_error=failure.chained_error)
        return refusal._replace(message=clip(message), toast=toast)
