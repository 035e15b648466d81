"""The limits around one running function. The same guard runs on a thread and inside a worker."""

from __future__ import annotations

import logging
import math
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from typing import Any

from .. import environment, failures
from ..context import GPUContext
from ..devices import leftovers
from ..devices.base import Meter
from ..devices.cuda import CudaMeter
from ..devices.ram import FASTEST_MB_PER_S, RamMeter
from ..failures import Failure
from ..status import Status, Terms, Tuning
from . import precision, watchdog
from .interrupt import Interrupt, Interrupter

RESEND_S = 0.25
"""How long `finally` blocks get before a swallowed interrupt is sent again."""
CLOSE_GRACE_S = 0.25
"""How long a cancelled stream gets to reach a `yield`, where it can be closed without an interrupt."""

_STEADY_AFTER_S = 0.5
_STEADY_WITHIN_MB = 16
_UNTUNED = Tuning()

log = logging.getLogger("gpu_dash")


class Guard:
    """Made on the thread that runs the function. Its verdict is `status.failure()`.

    `on_breach` is told of a broken limit at once, from the watchdog, while the function may still run.
    An `isolated` call has its process to itself, so the kernel can be told to refuse RAM far over the cap.
    """

    def __init__(
        self,
        terms: Terms,
        status: Status,
        on_breach: Callable[[Failure], object] | None = None,
        interrupter: Interrupter | None = None,
        isolated: bool = False,
    ) -> None:
        self.context = GPUContext(terms, status)
        self.interrupter = interrupter or Interrupter()
        self.value: Any = None
        self._error: BaseException | None = None
        self._terms = terms
        self._status = status
        self._on_breach = on_breach
        self._isolated = isolated
        self._lock = threading.Lock()
        self._meter: Meter | None = None
        self._deadline = 0.0
        self._grace_s = 0.0
        self._interrupt_at = 0.0
        self._ended = False
        self._level_mb = 0.0
        self._level_since = 0.0

    def run(
        self, function: Callable[[], Any], streams: bool, on_return: Callable[[], None] | None = None
    ) -> Iterator[Any]:
        """Run `function` under the limits, yielding its items if it streams. Never raises."""
        self.begin(streams)
        try:
            if self._status.stopping:
                return
            with precision.autocast(self._terms):
                if streams:
                    yield from self._stream(self.interrupter.run(function))
                else:
                    self.value = self.interrupter.run(function)
                    if on_return is not None:
                        on_return()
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
            self.interrupter.run(items.close)

    def begin(self, streams: bool = False) -> None:
        self._grace_s = CLOSE_GRACE_S if streams else 0.0
        terms, tuning = self._terms, self._terms.tuning or _UNTUNED
        precision.set_tensor_cores(tuning.tensor_cores)
        try:
            if self.context.device_id is None or environment.is_emulated():
                self._meter = RamMeter(terms.memory_mb if self._isolated else None)
            else:
                self._meter = CudaMeter(
                    self.context.device_id, terms.memory_mb, tuning.budget_mb, self._isolated
                )
        except Exception:
            log.exception("%s runs without a memory limit, as its memory cannot be measured.", terms.name)
        self._status.started_at = self._level_since = now = time.monotonic()
        self._deadline = now + terms.time_limit
        watchdog.watch(self._check)

    def note(self, error: BaseException) -> None:
        """Take in what the function raised."""
        with self._lock:
            self._sample()
            if isinstance(error, Interrupt) or self._status.stopping:
                traceback.clear_frames(error.__traceback__)
                return
            failure = self._explain(error)
            if failure.outcome != "error":
                traceback.clear_frames(error.__traceback__)  # Their locals hold the memory that ran out.
            if failure.toast is None:
                self._error = error
            self._status.fail(failure, time.monotonic())

    def end(self) -> None:
        watchdog.unwatch(self._check)
        now = time.monotonic()
        with self._lock:
            if self._ended:
                return
            self._ended = True
            self._sample()
            if not self._status.stopping and (failure := self._breach(now) or self._marked()):
                self._status.fail(failure, now)
        self._status.ended_at = now
        if self._meter is not None:
            self._status.kept_mb = leftovers.kept_mb(self._terms.name, self._terms.device, self._meter)
            try:
                self._meter.close()
            except Exception:
                log.exception("The memory cap of %s could not be lifted.", self._terms.name)

    def take_value(self) -> Any:
        """Hand over the result. The watchdog keeps this guard a little longer, and must not keep that too."""
        value, self.value = self.value, None
        return value

    def take_error(self) -> BaseException | None:
        """The function's own exception. Its traceback leads back here, so keeping it would make a cycle."""
        error, self._error = self._error, None
        return error

    def _check(self, now: float) -> float:
        status = self._status
        with self._lock:
            if self._ended:
                return 0
            self._sample()
            if not status.stopping and (failure := self._breach(now)):
                failure = failure._replace(traceback=failures.frames_at(self.interrupter.frames()))
                status.fail(failure, now)
                self._interrupt(now)
                if self._on_breach is not None:
                    self._on_breach(failure)
            elif status.stopping and now >= (status.cancelled_at or 0) + self._grace_s:
                self._interrupt(now)
            return 0 if status.stopping else min(self._deadline - now, self._ram_can_wait_s(now))

    def _ram_can_wait_s(self, now: float) -> float:
        """RAM is only sampled, so it is watched closely while it moves or is near its cap."""
        if not isinstance(self._meter, RamMeter):
            return math.inf
        used_mb = self._status.used_mb or 0
        if abs(used_mb - self._level_mb) > _STEADY_WITHIN_MB:
            self._level_mb, self._level_since = used_mb, now
        if now < self._level_since + _STEADY_AFTER_S:
            return 0
        return ((self._terms.memory_mb or math.inf) - used_mb) / FASTEST_MB_PER_S

    def _interrupt(self, now: float) -> None:
        if now >= self._interrupt_at:
            self._interrupt_at = now + RESEND_S
            self.interrupter.send()

    def _sample(self) -> None:
        meter, status = self._meter, self._status
        if meter is None:
            return
        try:
            meter.sample()
        except Exception:  # A failed CUDA context, most likely: the function's own error will say so.
            return
        status.used_mb, status.peak_mb, status.shared = meter.used_mb, meter.peak_mb, meter.shared
        status.loaded_mb, status.total_mb = meter.loaded_mb, meter.total_mb

    def _breach(self, now: float) -> Failure | None:
        terms = self._terms
        if terms.memory_mb is not None and (self._status.peak_mb or 0) > terms.memory_mb:
            return failures.memory_limit(terms.name, terms.memory_mb, terms.memory_advice)
        if now >= self._deadline:
            return failures.time_limit(terms.name, terms.time_limit, terms.time_advice)
        return None

    def _marked(self) -> Failure | None:
        message = self.context._marked_failed
        return None if message is None else Failure("error", "mark_failed", failures.clip(message))

    def _explain(self, error: BaseException) -> Failure:
        terms = self._terms
        if not failures.is_out_of_memory(error):
            return failures.raised(error)
        try:
            capped = self._meter is not None and self._meter.refused(error)
            over_budget = not capped and isinstance(self._meter, CudaMeter) and self._meter.met_budget()
        except Exception:
            capped = over_budget = False
        if over_budget and terms.tuning and terms.tuning.budget_mb:
            return failures.over_budget(terms.name, terms.tuning.budget_mb, failures.frames_of(error))
        if capped and terms.memory_mb is not None:
            return failures.memory_limit(
                terms.name, terms.memory_mb, terms.memory_advice, failures.frames_of(error)
            )
        return failures.raised(error, "out_of_memory")
