"""Says what a maintainer can try about each kind of failure."""

from __future__ import annotations

import logging
import math

from ..core import call_ids, clock
from ..core.failures import subtype_of
from ..core.records import CallRecord
from .known_errors import KNOWN_ERRORS

INPUT_ERRORS = ("Error", "ValueError", "TypeError", "AssertionError", "ValidationError", "mark_failed")
"""The error types that suggest bad input. `Error` is `gr.Error`."""

TO_TRY: dict[str, str] = {
    "error": "Read the traceback, and see how the call's inputs differ from those of calls that succeed.",
    "rejected": "Nothing: check= turned the input away before any GPU was asked for.",
    "cancelled": "Nothing, unless visitors often give up. Then make the function faster, or stream it.",
    "time_limit": "Raise time_limit, or bound the input. The traceback shows where the call was stopped.",
    "memory_limit": "Load weights at module level, use torch.inference_mode(), or raise memory_mb.",
    "out_of_memory": 'Use smaller batches, half precision or size="xlarge". Set memory_mb too.',
    "busy": "Look for a call that will not end. Raise GPU_DASH_MAX_CONCURRENT, or lower memory_mb.",
    "queue_full": "Raise max_size in demo.queue(), or the event's concurrency_limit.",
    "quota_exceeded": "Lower duration towards the time really held, or give the function a fallback=.",
    "illegal_duration": "Lower duration, or the time_limit from which it is derived.",
    "no_gpu": "ZeroGPU had none free. A fallback= can serve the visitor on the CPU.",
    "reservation_exceeded": "Raise duration. It has to cover the cold start too.",
    "unpicklable": "Pass and return plain values, and call .cpu() on tensors.",
    "worker_died": "Suspect native code, or too much RAM. Look at the line that it was last on.",
    "platform_error": "ZeroGPU failed before the function began. A fallback= can serve the visitor anyway.",
}
_FOR_BAD_INPUT = "Read the traceback. If it is bad input, move the test to check=, where it costs no quota."
_FOR_AN_UNKNOWN_OUTCOME = "A newer gpu_dash recorded this outcome. Upgrade to see what it means."
_FOR_THE_CONTAINER = (
    "The whole app was running out of RAM. Lower GPU_DASH_MAX_CONCURRENT, or keep less in RAM."
)
_LOG_EVERY_S = 60
_MAX_LOGGED = 1000

log = logging.getLogger("gpu_dash")


def what_to_try(outcome: str, error_type: str | None, cause: str | None = None) -> str:
    """Return the advice for a failure. For a known error, it gives the cause and then the cure."""
    if (known := KNOWN_ERRORS.get(cause or "")) is not None:
        return f"{known.cause} {known.cure}"
    if outcome == "error" and error_type in INPUT_ERRORS:
        return _FOR_BAD_INPUT
    if subtype_of(error_type) == "container":
        return _FOR_THE_CONTAINER
    return TO_TRY.get(outcome, _FOR_AN_UNKNOWN_OUTCOME)


class CureLog:
    """Logs the cure of each known error, at most once a minute for each function."""

    def __init__(self) -> None:
        self._logged_at: dict[tuple[str, str | None], float] = {}

    def add(self, record: CallRecord) -> None:
        key, now = (record.function, record.cause), clock.now()
        if now >= self._logged_at.get(key, -math.inf) + _LOG_EVERY_S:
            if len(self._logged_at) >= _MAX_LOGGED:
                self._logged_at.clear()
            self._logged_at[key] = now
            advice = what_to_try(record.outcome, record.error_type, record.cause)
            text = f"{record.function} failed with {record.cause}. {advice}"
            log.warning("%s", call_ids.with_short_id(text, record.id))
