"""Builds a call's `CallRecord` and `CallDetails`, at the moment when the call gets its result."""

from __future__ import annotations

import math
import time

from . import call_ids, clock, environment
from .call import Call
from .failures import Failure
from .records import CallDetails, CallRecord, Priority, Source


def make_record(call: Call, failure: Failure | None) -> CallRecord:
    now, status, spec = clock.now(), call.status, call.spec
    started, forked = status.started_at, status.forked_at
    startup_s = None
    if call.in_worker and started is not None:
        startup_s = 0.0 if forked is None else started - forked
    first_output_at = call.first_output_at or (now if failure is None else None)
    record = object.__new__(CallRecord)  # A frozen dataclass's constructor is several times slower.
    vars(record).update(
        id=call.id,
        function=spec.name,
        outcome="ok" if failure is None else failure.outcome,
        priority=spec.priority,
        device=spec.device if call.admitted else None,
        size=call.size,
        started_at=call.started_at,
        wait_s=max(0.0, (forked or started or now) - call.made_at),
        startup_s=startup_s,
        run_s=None if started is None else (status.ended_at or now) - started,
        first_output_s=None if first_output_at is None else first_output_at - call.made_at,
        cold=None if startup_s is None else forked is not None,
        requested_s=call.requested_s,
        peak_memory_mb=status.peak_mb,
        memory_shared=bool(status.shared),
        fallback_reason=call.fallback_reason,
        source=call.source,
        error_type=None if failure is None else failure.recorded_type,
        error=None if failure is None else failure.message,
        traceback=None if failure is None else failure.traceback,
        queue_s=call.queue_s,
        visitor=call.visitor,
        repeats=None,
        cause=None if failure is None else failure.cause,
        deploy=None,
    )
    return record


def make_refusal(function: str, priority: Priority, source: Source, visitor: str | None) -> CallRecord:
    """Return the record of a request that Gradio's full queue has just turned away."""
    return CallRecord(
        id=call_ids.new_id(),
        function=function,
        outcome="queue_full",
        priority=priority,
        started_at=time.time(),
        source=source,
        visitor=visitor,
        error="Gradio's queue was full. Raise its size with demo.queue(max_size=…).",
    )


def make_details(call: Call, record: CallRecord, failure: Failure | None) -> CallDetails:
    """Complete the call's details. `runtime/reservations.py` has set those about its `duration`."""
    status, spec, details = call.status, call.spec, call.details
    details.time_limit_s = None if spec.time_limit == math.inf else spec.time_limit
    details.memory_limit_mb = spec.memory_mb
    details.loaded_mb = status.loaded_mb
    details.kept_mb = status.kept_mb
    details.left_out = None if spec.in_verdict else True
    if failure is not None:
        details.chained_error = failure.chained_error
    # On the emulator, the advice would mistake the local GPU's memory size for ZeroGPU's.
    if status.total_mb is not None and not environment.is_emulated():
        details.total_mb = status.total_mb
    if call.granted_at is not None and record.run_s is not None and call.fallback_reason is None:
        details.overhead_s = max(0, clock.now() - call.granted_at - (record.startup_s or 0) - record.run_s)
    return details
