"""What is kept of a call once it has ended."""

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
BLAMELESS: tuple[Outcome, ...] = ("rejected", "cancelled", "quota_exceeded")
"""The visitor's own doing. They are shown, but count neither for nor against the app."""
FAULTS: tuple[Outcome, ...] = tuple(outcome for outcome in OUTCOMES if outcome not in ("ok", *BLAMELESS))

JOB_PREFIX = "job: "
"""Stands before a script's name, as the function of a job's record."""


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
    """From the call to its first streamed item, or to its result."""
    cold: bool | None = None
    requested_s: int | None = None
    """The reservation that ZeroGPU's scheduler was asked for, after the client's scaling."""
    peak_memory_mb: float | None = None
    memory_shared: bool = False
    """The call overlapped another in one process, so its peak is a lower bound: sampled, on a GPU."""
    fallback_reason: Outcome | None = None
    source: Source = "python"
    error_type: str | None = None
    error: str | None = None
    traceback: str | None = None
    """Frames and exception types. Messages can quote a prompt, so they appear in `error` alone."""
