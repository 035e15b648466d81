"""The live state of one call: written where the function runs, and read from anywhere."""

from __future__ import annotations

from typing import NamedTuple

from .failures import Failure
from .records import Priority


class Tuning(NamedTuple):
    """The settings that act where a call runs. They travel with it, since a worker's copy would go stale."""

    budget_mb: float | None = None
    mixed_precision: bool | str = False
    tensor_cores: bool | None = None
    frees_cache: bool = False
    batch_size_factor: float = 1
    cuda_graphs: bool = False


class CallSpec(NamedTuple):
    """What a call was granted."""

    name: str
    priority: Priority
    device: str
    time_limit: float
    memory_mb: float | None
    time_advice: str = "Raise it with time_limit=… on the decorator."
    memory_advice: str = "Raise it with memory_mb=… on the decorator."
    tuning: Tuning | None = None
    is_placed: bool = False
    """Another GPU would do, if this one fails its first allocation."""


class Conditions(NamedTuple):
    """How a call was asked for. Advice and `duration="auto"` need more than its record has."""

    setup: str | None = None
    """Stands for the function's code, the card and the size."""
    duration_kind: str | None = None
    """`default`, `fixed`, `callable` or `auto`."""
    duration_scale: float | None = None
    """What ZeroGPU's client multiplies a duration by."""
    queue_size: int | None = None
    """How many events Gradio's queue holds, if it has a bound."""
    figures: str | None = None
    predicted_s: float | None = None


class ReservationPlan(NamedTuple):
    """What is known of a function's reservations before any call."""

    conditions: Conditions
    size: str | None
    requested_s: int | None
    """By a call whose arguments make no difference. `None` off ZeroGPU, or if they always do."""


class Status:
    """Times are from `clock.now`, which a process shares with those that it forks.

    Each figure has one writer, so none needs a lock. The caller's side writes only the first two.
    """

    cancelled_at: float | None = None
    reserved_until: float | None = None
    """When ZeroGPU's reservation ends."""
    started_at: float | None = None
    failed_at: float | None = None
    ended_at: float | None = None
    stuck_at: float | None = None
    """When a stopped call that has not ended was given up on. Its slot can then go to another call."""
    pid: float | None = None
    forked_at: float | None = None
    """Set only on a worker's first call."""
    used_mb: float | None = None
    peak_mb: float | None = None
    shared: float | None = None
    loaded_mb: float | None = None
    """What the device held before the call."""
    total_mb: float | None = None
    kept_mb: float | None = None
    """The least of what the call still held at its end, and of the growth since the function's last call."""

    _failure: Failure | None = None

    def failure(self) -> Failure | None:
        return self._failure

    def fail(self, failure: Failure, now: float) -> None:
        self._failure = failure
        self.failed_at = now

    def allowed_s(self, time_limit: float) -> float:
        """Return how long the function may run: to its time limit or its reservation's end, if sooner."""
        until, started = self.reserved_until, self.started_at
        return time_limit if until is None or started is None else min(time_limit, max(0.0, until - started))

    @property
    def stopping(self) -> bool:
        return self.cancelled_at is not None or self.failed_at is not None
