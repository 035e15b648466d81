"""The limits and the live status of one call. The running function writes the status, and others read it."""

from __future__ import annotations

from typing import NamedTuple

from .failures import Failure
from .profile import Profile, SharedProfile
from .records import Priority


class Tuning(NamedTuple):
    """The settings that apply where the function runs.

    They are sent with each call, because a worker's own copy of the settings would miss any change made after
    the fork.
    """

    budget_mb: float | None = None
    mixed_precision: bool | str = False
    tensor_cores: bool | None = None
    frees_cache: bool = False
    batch_size_factor: float = 1
    cuda_graphs: bool = False
    profile: bool = True


class CallSpec(NamedTuple):
    """The name, device and limits of a call."""

    name: str
    priority: Priority
    device: str
    time_limit: float
    memory_mb: float | None
    time_advice: str = "Raise it with time_limit=… on the decorator."
    memory_advice: str = "Raise it with memory_mb=… on the decorator."
    tuning: Tuning | None = None
    is_placed: bool = False
    """Whether gpu_dash picks the GPU (`device="auto"`). If so, it can try another GPU when one fails."""
    duration_advice: str = "Raise it with duration=…."
    in_verdict: bool = True
    """Whether the call counts in the app's health."""


class ReservationPlan(NamedTuple):
    """The GPU size and the seconds that a function will request from ZeroGPU, as known before any call."""

    setup: str | None
    duration_kind: str | None
    duration_scale: float | None
    """These three are stored with each call. `CallDetails` describes them."""
    size: str | None
    requested_s: int | None
    """The seconds that a call requests by default. `None` off ZeroGPU, or if `duration` is a callable."""


class Status:
    """The timings and memory readings of a running call.

    Times come from `clock.now`, which gives the same values in a forked worker. Each field has one writer, so
    no lock is needed. The caller's side writes only `cancelled_at` and `reserved_until`.
    """

    cancelled_at: float | None = None
    reserved_until: float | None = None
    """When ZeroGPU's reservation ends."""
    started_at: float | None = None
    failed_at: float | None = None
    ended_at: float | None = None
    stuck_at: float | None = None
    """When gpu_dash gave up waiting for a stopped call to end. Its slot can then go to another call."""
    pid: float | None = None
    forked_at: float | None = None
    """When the call's worker was forked. It is set only on a worker's first call."""
    used_mb: float | None = None
    peak_mb: float | None = None
    shared: float | None = None
    """Whether the call overlapped another call on its device. It is a float, to fit in shared memory."""
    loaded_mb: float | None = None
    """The memory in use on the device before the call began."""
    total_mb: float | None = None
    kept_mb: float | None = None
    """The memory that the call left allocated. See `devices/retained_memory.py`."""

    _failure: Failure | None = None
    _profile: SharedProfile | None = None
    _output: str | None = None

    def failure(self) -> Failure | None:
        return self._failure

    def fail(self, failure: Failure, now: float) -> None:
        self._failure = failure
        self.failed_at = now

    def profile(self) -> SharedProfile | None:
        return self._profile

    def share_profile(self, profile: Profile) -> None:
        self._profile = profile

    def output(self) -> str | None:
        """Return what the call has printed or logged so far."""
        return self._output

    def share_output(self, text: str) -> None:
        self._output = text

    def allowed_s(self, time_limit: float) -> float:
        """Return `time_limit`, or the seconds from the call's start to its reservation's end if fewer."""
        until, started = self.reserved_until, self.started_at
        return time_limit if until is None or started is None else min(time_limit, max(0.0, until - started))

    @property
    def stopping(self) -> bool:
        """Whether the call has been cancelled or has failed."""
        return self.cancelled_at is not None or self.failed_at is not None
