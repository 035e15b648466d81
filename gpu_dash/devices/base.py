"""The types used for both GPUs and the CPU: a device's `Reading`, and a call's memory `Meter`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

MB = 2**20


@dataclass(frozen=True)
class Reading:
    """The state of one device at one moment. A field that could not be read is `None`."""

    device: str
    name: str
    total_mb: float | None = None
    used_mb: float | None = None
    free_mb: float | None = None
    """The memory that a new call could get."""
    own_mb: float | None = None
    """The part of `used_mb` that this app holds."""
    busy_percent: float | None = None
    celsius: float | None = None
    watts: float | None = None
    uuid: str | None = None
    capability: tuple[int, int] | None = None
    processes: tuple[tuple[int, float], ...] = ()
    """The pid and MB of each compute process on the GPU. In a container, these are the host's pids."""


class Meter(Protocol):
    """Measures one call's memory, above what was already in use when the meter was created."""

    used_mb: float | None
    peak_mb: float | None
    loaded_mb: float | None
    """The VRAM that was allocated before the call, such as weights. It is `None` on the CPU."""
    total_mb: float | None
    before_mb: float
    """The memory that the process held when the meter was created."""
    shared: bool
    """True if the call has overlapped another call on the same device in this process."""

    def sample(self) -> None: ...

    def close(self) -> None: ...
