"""Declares what is kept of a call once it has ended. Each stored field is declared here, and only here.

To add a field, declare it with a default, fill it in recording.py, and add its column in
history/migrations.py. To add an outcome, list it in `Outcome`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

Priority = Literal["high", "normal", "low"]
Source = Literal["browser", "api", "mcp", "python"]
Outcome = Literal[
    "ok",
    "error",
    "rejected",
    "cancelled",
    "time_limit",
    "memory_limit",
    "out_of_memory",
    "busy",
    "quota_exceeded",
    "illegal_duration",
    "no_gpu",
    "reservation_exceeded",
    "unpicklable",
    "worker_died",
    "platform_error",
]

PRIORITIES: tuple[Priority, ...] = get_args(Priority)
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
SOURCES: tuple[Source, ...] = get_args(Source)
CAUSED_BY_VISITOR: tuple[Outcome, ...] = ("rejected", "cancelled", "quota_exceeded")
"""These outcomes are shown, but count neither for nor against the app's health. Other failures are faults."""

JOB_PREFIX = "job: "
"""In a job's record, `function` is this prefix followed by the script's name."""


@dataclass(frozen=True, kw_only=True)
class CallRecord:
    """One finished call. A figure that was not measured is `None`."""

    id: str
    function: str
    outcome: Outcome
    priority: Priority
    device: str | None = None
    size: str | None = None
    started_at: float
    """Unix time at which the call was made."""
    wait_s: float | None = None
    startup_s: float | None = None
    run_s: float | None = None
    first_output_s: float | None = None
    """Seconds from the call until its first streamed item, or until its result."""
    cold: bool | None = None
    requested_s: int | None = None
    """The reservation that ZeroGPU's scheduler was asked for, after the client's scaling."""
    peak_memory_mb: float | None = None
    memory_shared: bool = False
    """The call overlapped another in one process, so its peak is a lower bound. On a GPU it is sampled."""
    fallback_reason: Outcome | None = None
    source: Source = "python"
    error_type: str | None = None
    error: str | None = None
    traceback: str | None = None
    """The frames and exception types. Messages can quote a prompt, so they appear only in `error`."""


@dataclass(init=False)
class CallDetails:
    """What history stores about a call besides its record, for the advice and for `duration="auto"`.

    These fields are not public, and are not exported. Make an empty one and assign its fields. That is
    faster than keyword arguments, and one is made on each call's path.
    """

    time_limit_s: float | None = None
    memory_limit_mb: float | None = None
    setup: str | None = None
    """A hash of the function's code, the card and the size."""
    duration_kind: str | None = None
    """`default`, `fixed`, `callable` or `auto`."""
    duration_scale: float | None = None
    """What ZeroGPU's client multiplied the duration by."""
    queue_size: int | None = None
    """How many events Gradio's queue holds, if it has a limit."""
    figures: str | None = None
    """With `duration="auto"`: the numeric features of the arguments, as a JSON object."""
    predicted_s: float | None = None
    loaded_mb: float | None = None
    """What torch held on the GPU before the call."""
    total_mb: float | None = None
    """The size of the GPU."""
    kept_mb: float | None = None
    """The memory that the call left allocated."""
    overhead_s: float | None = None
    """The time that the call had its device, apart from cold start and run: passing arguments and results."""
