"""What every kind of device reports."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

MB = 2**20


@dataclass(frozen=True)
class Reading:
    """One device at one moment. What could not be read is `None`."""

    device: str
    name: str
    total_mb: float | None = None
    used_mb: float | None = None
    free_mb: float | None = None
    """What a new call could get."""
    own_mb: float | None = None
    """This app's part of what is used."""
    busy_percent: float | None = None
    celsius: float | None = None
    watts: float | None = None
    uuid: str | None = None
    capability: tuple[int, int] | None = None
    processes: tuple[tuple[int, float], ...] = ()
    """The id and the MB of each that computes on it. In a container the ids are the host's."""


class Meter(Protocol):
    """One call's working memory, on top of what was there when the meter was made."""

    used_mb: float | None
    peak_mb: float | None
    loaded_mb: float | None
    total_mb: float | None
    before_mb: float
    """What the process held when the meter was made."""
    shared: bool

    def sample(self) -> None: ...

    def close(self) -> None: ...
