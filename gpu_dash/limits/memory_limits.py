"""The memory limit of one running call: when to measure its memory, and when to stop the call."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable

from ..core import failures
from ..core.call_state import CallSpec, Status
from ..core.failures import Failure
from ..devices import child_ram
from ..devices.base import Meter
from ..devices.block_owners import CONVOLUTION_FILE, Tag
from ..devices.cuda_meter import CudaMeter
from ..devices.ram_meter import FASTEST_MB_PER_S, RamMeter
from .interrupt import Interrupter

_STEADY_AFTER_S = 0.5
_STEADY_WITHIN_MB = 16

_READINGS_TO_REFUSE = 2
"""Raise `OutOfMemoryError` in the call after this many readings over the limit.

One reading is not enough: it may include a temporary workspace, such as cuDNN's, which is soon freed.
"""
_READINGS_TO_RECOVER = 3
"""How many more readings a function gets to free memory after its out-of-memory error."""
_REFUSE_WITHIN_S = 0.025
"""How long a call gets to raise the `OutOfMemoryError` that was sent to it, before it is stopped.

For example, a call that is blocked in C code cannot raise it.
"""
_REFUSE_ALONE_WITHIN_S = 1.0
"""`_REFUSE_WITHIN_S` for a call that runs alone. It is longer, since no other call needs the memory."""
_SMALLER_RETRY_SHARE = 0.9
"""A call counts as retrying with less memory if it uses under this fraction of the refused amount."""


class MemoryLimit:
    """The base class of the RAM and VRAM limits. Only one thread at a time may call its methods."""

    def __init__(self, spec: CallSpec, status: Status, meter: Meter) -> None:
        self.meter = meter
        self._spec = spec
        self._status = status

    def sample(self, at_once: bool = False) -> None:
        """Measure the call's memory, and copy the reading to the call's status."""
        meter, status = self.meter, self._status
        try:
            status.used_mb, status.peak_mb = self._read(at_once)
        except Exception:  # A failed CUDA context, most likely: the function's own error will say so.
            return
        status.shared, status.loaded_mb, status.total_mb = meter.shared, meter.loaded_mb, meter.total_mb

    def exceeded(self) -> Failure:
        spec = self._spec
        return failures.memory_limit(spec.name, spec.memory_mb or 0, spec.memory_advice)

    def _read(self, at_once: bool) -> tuple[float | None, float | None]:
        raise NotImplementedError

    def must_stop(self, now: float) -> bool:
        """Act on the last reading of a running call, and return whether the call must be stopped."""
        return self.is_over()

    def is_over(self) -> bool:
        """Return whether the last reading is over the limit."""
        raise NotImplementedError

    def can_wait_s(self, now: float) -> float:
        """Return the seconds until the next reading is needed."""
        raise NotImplementedError

    def refusal(self, out_of_memory: BaseException | None) -> Failure | None:
        """Return a failure if one of gpu_dash's limits refused the call an allocation, or else `None`."""
        raise NotImplementedError


class RamLimit(MemoryLimit):
    """Limits the RAM of a call on the CPU. In an `isolated` worker, the call's subprocesses count too."""

    meter: RamMeter

    def __init__(self, spec: CallSpec, status: Status, isolated: bool) -> None:
        self._children = child_ram.ChildrenMeter() if isolated else None
        super().__init__(spec, status, RamMeter(spec.memory_mb if isolated else None))
        self._level_mb = 0.0
        self._level_since: float | None = None

    def _read(self, at_once: bool) -> tuple[float | None, float | None]:
        meter = self.meter
        meter.sample()
        if self._children is None or meter.used_mb is None:
            return meter.used_mb, meter.peak_mb
        self._children.sample()
        used_mb = meter.used_mb + self._children.used_mb
        return used_mb, max(used_mb, self._status.peak_mb or 0)

    def is_over(self) -> bool:
        return (self._status.peak_mb or 0) > (self._spec.memory_mb or math.inf)

    def can_wait_s(self, now: float) -> float:
        """Return the seconds until the next reading: 0 while usage changes, and fewer near the limit.

        RAM is only sampled, so the next reading must come before the call could reach its limit.
        """
        used_mb = self._status.used_mb or 0
        if self._level_since is None or abs(used_mb - self._level_mb) > _STEADY_WITHIN_MB:
            self._level_mb, self._level_since = used_mb, now
        if now < self._level_since + _STEADY_AFTER_S:
            return 0
        return ((self._spec.memory_mb or math.inf) - used_mb) / FASTEST_MB_PER_S

    def refusal(self, out_of_memory: BaseException | None) -> Failure | None:
        return self.exceeded() if out_of_memory is not None and self.meter.is_capped else None


class VramLimit(MemoryLimit):
    """Limits the VRAM of a call on a GPU.

    When torch's allocator has no cap for the call, this class "refuses" the memory itself: it raises
    `OutOfMemoryError` in the call's thread, and stops the call if that does not free the memory.
    """

    meter: CudaMeter

    def __init__(
        self,
        spec: CallSpec,
        status: Status,
        index: int,
        tags: tuple[Tag, ...],
        isolated: bool,
        working_threads: Callable[[], list[Interrupter]],
    ) -> None:
        self._budget_mb = spec.tuning.budget_mb if spec.tuning else None
        super().__init__(spec, status, CudaMeter(index, tags, spec.memory_mb, self._budget_mb, isolated))
        self._working_threads = working_threads
        self._refusing: list[Interrupter] = []
        self._refusing_since = self._refused_mb = 0.0
        self._refused_at_reading: int | None = None
        self._has_refused = self._read_in_convolution = False

    def _read(self, at_once: bool) -> tuple[float | None, float | None]:
        was_in_convolution = self.is_over() and self._is_in_convolution()
        self.meter.sample(at_once)
        self._read_in_convolution = self.is_over() and (was_in_convolution or self._is_in_convolution())
        return self.meter.used_mb, self.meter.peak_mb

    def is_over(self) -> bool:
        """Return whether the latest reading, not the peak, is over the limit.

        The peak can include a temporary cuDNN workspace that the call did not really need.
        """
        return self.meter.readings_over > 0

    def must_stop(self, now: float) -> bool:
        readings, used_mb = self.meter.readings_over, self.meter.used_mb or 0
        if self._refusing and (not readings or used_mb < _SMALLER_RETRY_SHARE * self._refused_mb):
            self._withdraw()
        if readings < _READINGS_TO_REFUSE:
            return False
        if self._refused_at_reading is not None:
            return readings >= self._refused_at_reading + _READINGS_TO_RECOVER
        if any(thread.raised_at >= self._refusing_since for thread in self._refusing):
            self._refused_at_reading = readings
            return False
        if not self._refusing:
            if self._read_in_convolution and self.meter.may_be_over_by_a_workspace:
                return False  # cuDNN holds a large workspace while it benchmarks its algorithms.
            self._refusing_since, self._refused_mb = now, used_mb
        self._refusing = self._working_threads()
        for thread in self._refusing:
            thread.throw(self._out_of_memory)
        return now >= self._refusing_since + (
            _REFUSE_WITHIN_S if self.meter.shared else _REFUSE_ALONE_WITHIN_S
        )

    def can_wait_s(self, now: float) -> float:
        is_sampled = self.meter.shared or (self._spec.memory_mb is not None and not self.meter.is_capped)
        return 0 if is_sampled or self.is_over() else math.inf

    def refusal(self, out_of_memory: BaseException | None) -> Failure | None:
        if self._has_refused or self.meter.hit_cap(out_of_memory):
            return self.exceeded()
        if self._budget_mb and self.meter.hit_budget(out_of_memory):
            return failures.over_budget(self._spec.name, self._budget_mb)
        return None

    def _is_in_convolution(self) -> bool:
        innermost = (frame for thread in self._working_threads() for frame in thread.frames()[-1:])
        return any(frame.f_code.co_filename.endswith(CONVOLUTION_FILE) for frame in innermost)

    def _withdraw(self) -> None:
        for thread in self._refusing:
            thread.withdraw(self._out_of_memory)
        self._refusing, self._refused_at_reading = [], None

    def _out_of_memory(self) -> BaseException:
        self._has_refused = True
        spec = self._spec
        error: BaseException = sys.modules["torch"].cuda.OutOfMemoryError(
            f"CUDA out of memory. {spec.name} holds {self._refused_mb:.0f} MB, and its limit is "
            f"{spec.memory_mb:g} MB."
        )
        return error
