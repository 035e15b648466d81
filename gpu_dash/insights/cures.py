"""Says what a maintainer can try about each kind of failure."""

from __future__ import annotations

from ..core.failures import subtype_of

TO_TRY: dict[str, str] = {
    "error": "Read the traceback. If it is bad input, move the test to check=, where it costs no quota.",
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
    "worker_died": "Suspect native code, or too much RAM. Off ZeroGPU, isolate=True names the signal.",
    "platform_error": "ZeroGPU failed before the function began. A fallback= can serve the visitor anyway.",
}
_FOR_AN_UNKNOWN_OUTCOME = "A newer gpu_dash recorded this outcome. Upgrade to see what it means."
_FOR_THE_CONTAINER = (
    "The whole app was running out of RAM. Lower GPU_DASH_MAX_CONCURRENT, or keep less in RAM."
)


def what_to_try(outcome: str, error_type: str | None) -> str:
    if subtype_of(error_type) == "container":
        return _FOR_THE_CONTAINER
    return TO_TRY.get(outcome, _FOR_AN_UNKNOWN_OUTCOME)
