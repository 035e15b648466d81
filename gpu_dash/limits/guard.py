"""The limits around one running function. The same guard runs on a thread and inside a worker."""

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

from ..core import clock, environment, failures
from ..core.call_state import CallSpec, Status, Tuning
from ..core.context import GPUContext
from ..core.failures import Failure
from ..devices import block_owners, cuda, retained_memory
from . import descendants, torch_state, watchdog
from .helper_threads import HelperThreads
from .interrupt import Interrupt, Interrupter
from .memory_limits import MemoryLimit, RamLimit, VramLimit
from .stuck_calls import StuckTimer
from .subprocesses import Programs

CLOSE_GRACE_S = 0.25
"""How long a cancelled stream gets to reach a `yield`, where it can be closed without an interrupt."""

_PROGRAMS_EVERY_S = 0.2
"""A stopped call may go on to wait for another program."""
_HURRY_S = 1.0
"""A call that has not ended this long after its stop is checked less often."""
_POLL_S = 0.001
_UNTUNED = Tuning()

log = logging.getLogger("gpu_dash")


class Guard:
    """Made on the thread that runs the function. Its verdict is `status.failure()`.

    `on_breach` is told of a broken limit at once, from a watchdog, while the function may still run.
    An `isolated` call has its process to itself, so the kernel can be told to refuse RAM far over the cap.
    """

    def __init__(
        self,
        spec: CallSpec,
        status: Status,
        on_breach: Callable[[Failure], object] | None = None,
        interrupter: Interrupter | None = None,
        isolated: bool = False,
    ) -> None:
        self.context = GPUContext(spec, status, lambda: cuda.calls_on(spec.device) <= 1)
        self.interrupter = interrupter or Interrupter()
        self.helpers = HelperThreads(self.interrupter)
        self.value: Any = None
        self._programs = Programs()
        self._error: BaseException | None = None
        self._spec = spec
        self._status = status
        self._on_breach = on_breach
        self._isolated = isolated
        self._verdict_lock = threading.Lock()
        self._interrupt_lock = threading.RLock()
        self._memory_lock = threading.Lock()
        """Is held while the meter is read. The deadline's check never takes it."""
        self._memory: MemoryLimit | None = None
        self._deadline = self._grace_s = self._programs_at = 0.0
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
            self.note(error)
        finally:
            self.end()

    def _stream(self, items: Generator[Any, None, Any]) -> Iterator[Any]:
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
        torch_state.set_tensor_cores((spec.tuning or _UNTUNED).tensor_cores)
        try:
            self._memory = self._limit_memory(block)
        except Exception:
            log.exception("%s runs without a memory limit, as its memory cannot be measured.", spec.name)
        self.helpers.begin()
        self._programs.begin()
        self._status.started_at = now = clock.now()
        self._deadline = now + spec.time_limit
        watchdog.watch(self._check_time)
        watchdog.meters.watch(self._check_memory)

    def note(self, error: BaseException) -> None:
        """Take in what the function raised."""
        if isinstance(error, Exception) and self.helpers.error is not None:
            error = self.helpers.error  # It came first, and cut the function's stream short.
        failure = None if isinstance(error, Interrupt) or self._status.stopping else self._explain(error)
        with self._verdict_lock:
            if failure is None or self._status.stopping:
                failure = None
            else:
                self._error = error if failure.toast is None else None
                self._status.fail(failure, clock.now())
        self._sample_now()
        if failure is None or failure.outcome != "error":
            traceback.clear_frames(error.__traceback__)  # Their locals hold the call's memory.

    def end(self) -> None:
        """Give the verdict, and lift the limits."""
        if self._ended:
            return
        status, now = self._status, clock.now()
        self.helpers.end()
        try:
            if self.helpers.error is not None:
                self.note(self.helpers.error)
            self._give_verdict(now)
            if status.stopping:
                self.helpers.stop()
        finally:
            self._ended, self.helpers.error = True, None
            watchdog.unwatch(self._check_time)
            status.ended_at = now
            self._lift_memory_limit()
            with self._interrupt_lock:  # A watchdog's reference to a `Popen` would count as the app's.
                self._programs.end()

    def wait_for_helpers(self) -> None:
        """After `end`, wait until the threads that were stopped with the call have let go of the GPU."""
        while self.helpers.are_generating():
            self._note_if_stuck(clock.now())
            time.sleep(_POLL_S if self._status.stuck_at is None else watchdog.DOZE_S)

    def before_closing(self) -> None:
        """Look at the programs of a stopped stream, while its variables still hold them."""
        if self._status.stopping:
            descendants.kill_with_theirs(self._programs.waited_for(self.interrupter))

    def take_value(self) -> Any:
        """Hand over the result. The watchdog keeps this guard a little longer, and must not keep that too."""
        value, self.value = self.value, None
        return value

    def take_error(self) -> BaseException | None:
        """The function's own exception. Its traceback leads back here, so keeping it would make a cycle."""
        error, self._error = self._error, None
        return error

    def _limit_memory(self, block: FrameType | None) -> MemoryLimit:
        spec, index = self._spec, self.context.device_id
        if index is None or environment.has_fake_gpu():
            return RamLimit(spec, self._status, self._isolated)
        self.interrupter.call, tag = block_owners.tagged_call()
        tags = (tag,) if block is None else (tag, block_owners.tag_of_block(block))
        return VramLimit(spec, self._status, index, tags, self._isolated, self._working_threads)

    def _working_threads(self) -> list[Interrupter]:
        return self.helpers.generating() or [self.interrupter]

    def _give_verdict(self, now: float) -> None:
        if now < self._deadline:
            self._deadline = math.inf  # It was in time, however long its last reading takes.
        self._sample_now()
        memory, marked = self._memory, self.context._marked_failed
        if memory is not None and memory.is_over():
            failure = memory.exceeded()
        elif now >= self._deadline:
            failure = self._overdue()
        elif marked is not None:
            failure = Failure("error", "mark_failed", failures.clip(marked))
            failure = self._after_refusal(failure, None, keeps_error=True) or failure
        else:
            return
        with self._verdict_lock:
            if not self._status.stopping:
                self._status.fail(failure, now)

    def _check_time(self, now: float) -> float:
        status = self._status
        if self._ended:
            return math.inf
        if not status.stopping:
            if now < self._deadline:
                return self._deadline - now
            self._stop(self._overdue(), now)
        elif now >= (status.cancelled_at or 0) + self._grace_s:
            self._interrupt(now)
        if now < (status.failed_at or status.cancelled_at or now) + _HURRY_S:
            return 0
        self._note_if_stuck(now)
        return math.inf

    def _note_if_stuck(self, now: float) -> None:
        status = self._status
        self._stuck_timer = self._stuck_timer or StuckTimer(status.failed_at or status.cancelled_at or now)
        threads = self.helpers.generating() + ([] if self._ended else [self.interrupter])
        if status.stuck_at is None and self._stuck_timer.has_run_out(threads, now):
            status.stuck_at = now

    def _check_memory(self, now: float) -> float:
        if self._status.stuck_at is not None:
            self._lift_memory_limit()  # Otherwise every later call would count as overlapping this one.
        with self._memory_lock:
            if (memory := self._memory) is None:
                return math.inf
            memory.sample()
            must_stop = not self._status.stopping and memory.must_stop(now)
            can_wait_s = memory.can_wait_s(now)
        if must_stop:
            self._stop(memory.exceeded(), now)
        return can_wait_s

    def _stop(self, failure: Failure, now: float) -> None:
        failure = failure._replace(traceback=failures.frames_at(self.interrupter.frames()))
        with self._verdict_lock:
            if self._status.stopping or self._ended:
                return
            self._status.fail(failure, now)
        try:
            self._interrupt(now)
        finally:
            if self._on_breach is not None:
                self._on_breach(failure)

    def _interrupt(self, now: float) -> None:
        """Interrupt the call, once the children of the programs that it waits for are dead.

        The interrupt can end a program, and then the worker. Nothing could find those children after that.
        """
        if not self._interrupt_lock.acquire(blocking=False):
            return  # The other watchdog is doing it, and must not be overtaken.
        try:
            with descendants.killing(self._programs_to_kill(now)):
                self.interrupter.send()
            self.helpers.stop()
        finally:
            self._interrupt_lock.release()

    def _programs_to_kill(self, now: float) -> list[psutil.Process]:
        if now < self._programs_at:
            return []
        self._programs_at = now + _PROGRAMS_EVERY_S
        return self._programs.waited_for(self.interrupter)

    def _overdue(self) -> Failure:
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

    def _explain(self, error: BaseException) -> Failure:
        out_of_memory = error if failures.is_out_of_memory(error) else None
        failure = failures.raised(error, "error" if out_of_memory is None else "out_of_memory")
        # A `gr.Error` is the app's own word to the visitor.
        keeps_error = isinstance(error, getattr(sys.modules.get("gradio"), "Error", ()))
        return self._after_refusal(failure, out_of_memory, keeps_error) or failure

    def _after_refusal(
        self, failure: Failure, out_of_memory: BaseException | None, keeps_error: bool
    ) -> Failure | None:
        """Blame a failure on our memory limit, if that has refused the call an allocation."""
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
        return refusal._replace(message=failures.clip(message), traceback=failure.traceback, toast=toast)
