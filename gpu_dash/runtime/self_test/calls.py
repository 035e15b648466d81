"""The self-test's checks of a GPU call, the memory limit and the time limit."""

from __future__ import annotations

import sys
import time
from typing import Any, NamedTuple

from ...config.options import Options
from ...core import clock, recording
from ...core.call import Call
from ...core.failures import Failure
from ...core.records import CallRecord
from ...core.signature import UserFunction
from ...devices import cuda
from ...insights import known_errors
from ..decorated_function import DecoratedFunction
from ..engine import Engine
from . import probes
from .report import Result

NAME = "self-test"
DURATION_S = 30
"""This has to cover a cold start, which moves all the app's weights. Only the time held is charged."""
_TIME_LIMIT_S = 0.5
_GENEROUS_TIME_LIMIT_S = 20
_RELEASE_WAIT_S = 10


class _Ended(NamedTuple):
    record: CallRecord
    value: Any
    was_released: bool
    held_s: float
    """How long the call had a GPU of ZeroGPU's, which is the time that is charged."""
    cause: str | None

    def failure(self) -> Result:
        record, cause = self.record, f" ({self.cause})" if self.cause else ""
        kind = f"{record.error_type}: " if record.error_type else ""
        return Result("failed", f"The call ended as {record.outcome}{cause}. {kind}{record.error}")


class _UnlistedFunction(DecoratedFunction):
    """Uses the app's queue, limits and runners, but is not one of the app's functions."""

    def _register(self) -> None:
        pass

    def call_unrecorded(self, probe: probes.Probe, time_limit: float, memory_mb: float | None) -> _Ended:
        """Make one call, which reaches neither the history, the metrics nor the verdict."""
        ends: list[tuple[CallRecord, Failure | None]] = []
        spec = self._current_spec()._replace(time_limit=time_limit, memory_mb=memory_mb)
        call = Call(spec, "python", lambda _, why: ends.append((recording.make_record(call, why), why)))
        self.submit(call, (probe,), {})
        call.receive()
        ((record, failure),) = ends
        call.wait_for_release(time.monotonic() + _RELEASE_WAIT_S)
        held_s = 0 if call.granted_at is None else clock.now() - call.granted_at
        if failure is None:
            return _Ended(record, call.take_result(), call.released, held_s, None)
        return _Ended(record, None, call.released, held_s, known_errors.cause_of(failure))


class CallChecks:
    """Makes at most three calls, in the order of its methods. None is made after one that could not begin."""

    def __init__(self, engine: Engine) -> None:
        self.held_s = 0.0
        self._engine = engine
        self._function: _UnlistedFunction | None = None
        self._last: CallRecord | None = None
        # Starting CUDA on a thread would break the workers of an app that uses `isolate=True`.
        is_isolated = any(each.isolate for each in engine.registry.options.copy().values())
        self._isolate = is_isolated and not engine.on_zerogpu and cuda.initialised_torch() is None

    def gpu_call(self) -> Result:
        if self._engine.settings.disable:
            return Result("skipped", "The setting disable is on.")
        ended = self._call(probes.multiply, _GENEROUS_TIME_LIMIT_S)
        if (record := ended.record).outcome != "ok":
            return ended.failure()
        where, is_right = ended.value
        times = {"Wait": record.wait_s, "cold start": record.startup_s, "run": record.run_s}
        timing = ", ".join(f"{name} {value:.2f} s" for name, value in times.items() if value is not None)
        if record.requested_s is not None:
            timing += f", reserved {record.requested_s} s"
        if is_right is None:
            return Result("passed", f"It ran on {where}, with no torch, as the app imports none. {timing}.")
        if is_right:
            return Result("passed", f"A matrix product on {where} was right. {timing}.")
        return Result("failed", f"A matrix product on {where} was wrong. {timing}.")

    def memory_limit(self) -> Result:
        if not self._can_call():
            return _NO_CALL
        is_vram = probes.has_vram(self._engine.default_device)
        if is_vram and sys.modules.get("torch") is None:
            return Result("skipped", "Only torch's VRAM is limited, and the app has not imported torch.")
        probe = probes.exceed_vram if is_vram else probes.exceed_ram
        ended = self._call(probe, _GENEROUS_TIME_LIMIT_S, probes.LIMIT_MB)
        record, kind = ended.record, "VRAM" if is_vram else "RAM"
        tried = f"{probes.OVER_LIMIT_MB} MB of {kind} under a {probes.LIMIT_MB} MB limit"
        if ended.value == "refused":
            return Result("passed", f"torch refused {tried}.")
        # With VRAM, the probe catches its error. So a failed call may have been refused within its limit.
        is_over = not is_vram or (record.peak_memory_mb or 0) > probes.LIMIT_MB
        if ended.value == "sampled" or (record.outcome == "memory_limit" and is_over):
            return Result("passed", f"A call that tried {tried} was stopped after {record.run_s:.2f} s.")
        if record.outcome != "ok":
            return ended.failure()
        if ended.value == "no room":
            return Result("skipped", "The GPU has too little free memory to tell a limit from a full GPU.")
        if record.memory_shared and not is_vram:
            return Result("skipped", "Another call overlapped, and RAM is not limited then. Try again.")
        return Result("failed", f"A call kept {tried}, and was not stopped.")

    def time_limit(self) -> Result:
        if not self._can_call():
            return _NO_CALL
        has_worker = self._engine.on_zerogpu or self._isolate
        ended = self._call(probes.wait_in_c if has_worker else probes.wait_in_python, _TIME_LIMIT_S)
        if ended.record.outcome not in ("ok", "time_limit"):
            return ended.failure()
        call, run_s = f"A call with a {_TIME_LIMIT_S} s limit", ended.record.run_s or 0
        if run_s >= probes.GIVE_UP_S or ended.record.outcome == "ok":
            return Result("failed", f"{call} ran to its end, after {run_s:.2f} s.")
        if not ended.was_released:
            return Result("failed", f"{call} was stopped, but kept its device for over {_RELEASE_WAIT_S} s.")
        how = "Its worker was killed" if has_worker else "Its thread was interrupted"
        return Result("passed", f"{call} ended after {run_s:.2f} s. {how}.")

    def _can_call(self) -> bool:
        return self._last is not None and self._last.run_s is not None

    def _call(self, probe: probes.Probe, time_limit: float, memory_mb: float | None = None) -> _Ended:
        self._last = None
        if self._function is None:
            options = Options(
                priority="low",
                duration=DURATION_S,
                isolate=self._isolate,
                name=NAME,
                in_verdict=False,
            )
            self._function = _UnlistedFunction(UserFunction(probes.run), options, self._engine)
        ended = self._function.call_unrecorded(probe, time_limit, memory_mb)
        self._last = ended.record
        self.held_s += ended.held_s
        return ended


_NO_CALL = Result("skipped", "It needs a call that can begin.")
