"""Declares the fields that are stored for a finished call. Each is declared here, and only here.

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
    "queue_full",
]

PRIORITIES: tuple[Priority, ...] = get_args(Priority)
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
SOURCES: tuple[Source, ...] = get_args(Source)
CAUSED_BY_VISITOR: tuple[Outcome, ...] = ("rejected", "cancelled", "quota_exceeded", "queue_full")
"""These outcomes do not count against the success rate. Any other failure is called a fault."""
TURNED_AWAY: tuple[Outcome, ...] = ("queue_full", "busy", "quota_exceeded", "no_gpu")
"""The outcomes of a call that never ran, because there was no room or no quota for it."""

JOB_PREFIX = "job: "
"""In a job's record, `function` is this prefix followed by the script's name."""


@dataclass(frozen=True, kw_only=True)
class CallRecord:
    """The record of one finished call. A value that was not measured is `None`."""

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
    """The GPU seconds requested from ZeroGPU, after the `spaces` client has scaled `duration`."""
    peak_memory_mb: float | None = None
    memory_shared: bool = False
    """Whether the call overlapped another call in one process. If so, `peak_memory_mb` is a lower bound.

    On a GPU, that peak comes from periodic readings, which can miss a short spike.
    """
    fallback_reason: Outcome | None = None
    source: Source = "python"
    error_type: str | None = None
    error: str | None = None
    traceback: str | None = None
    """The stack frames and exception types. Messages can quote a prompt, so only `error` has them."""
    # Add a new field last, so that the columns of a CSV export keep their positions.
    queue_s: float | None = None
    """The seconds that the request waited in Gradio's queue, before `started_at`."""
    visitor: str | None = None
    """A short keyed hash that tells callers apart for one day."""
    repeats: int | None = None
    """How many more calls this record stands for. Only a flood of `queue_full` refusals is merged."""
    cause: str | None = None
    """The slug of a known error, such as "device_side_assert"."""
    deploy: str | None = None
    """The id of the deploy that ran the call."""


@dataclass(init=False)
class CallDetails:
    """Extra fields that are stored with a call's `CallRecord`. The advice and `duration="auto"` use them.

    These fields are not public API, and CSV and JSON Lines exports leave them out. Create an empty
    `CallDetails` and assign its fields. That is faster than keyword arguments, which matters because every
    call creates one.
    """

    time_limit_s: float | None = None
    memory_limit_mb: float | None = None
    setup: str | None = None
    """A hash of the function's code, the GPU model and ZeroGPU's `size`."""
    duration_kind: str | None = None
    """`default`, `fixed`, `callable` or `auto`."""
    duration_scale: float | None = None
    """The factor by which the `spaces` client multiplied `duration`."""
    queue_size: int | None = None
    """How many events Gradio's queue holds, if it has a limit."""
    figures: str | None = None
    """The numeric features of the arguments, as a JSON object."""
    predicted_s: float | None = None
    loaded_mb: float | None = None
    """The GPU memory that torch held before the call."""
    total_mb: float | None = None
    """The total memory of the GPU."""
    kept_mb: float | None = None
    """The memory that the call left allocated."""
    overhead_s: float | None = None
    """The time that the call had its device, apart from cold start and run: passing arguments and results."""
    chained_error: str | None = None
    """The types and messages of the exceptions that led to `error`. It is stored only when `error` is."""
    quota_left_s: float | None = None
    """The seconds of quota that the visitor had left, if ZeroGPU refused the call and said so."""
    left_out: bool | None = None
    """True if the call's function was left out of the verdict."""
