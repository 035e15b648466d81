"""Who may run, and who is next. A pure state machine: its owner supplies the lock and the clock."""

from __future__ import annotations

import bisect
import math
from dataclasses import dataclass, field

from .records import PRIORITIES, Priority

AGEING_S = 10.0
"""Waiting this long is worth one step of priority, so that low priority cannot starve."""


@dataclass(eq=False)
class Request:
    id: str
    priority: Priority
    memory_mb: float
    devices: tuple[str, ...]
    """Any of these will do."""
    arrived_at: float
    must_fit: bool = False
    """The memory is a need, not just a cap: even a lone request waits until that much is free."""
    granted: str | None = None

    @property
    def turn(self) -> float:
        return self.arrived_at + AGEING_S * PRIORITIES.index(self.priority)


@dataclass
class Pool:
    """One device's slots and memory."""

    slots: float
    total_mb: float = math.inf
    loaded_mb: float = 0
    """Taken by weights and other processes, as last measured with no call running."""
    holders: list[Request] = field(default_factory=list)

    @property
    def reserved_mb(self) -> float:
        return sum(holder.memory_mb for holder in self.holders)

    @property
    def room_mb(self) -> float:
        return max(0, self.total_mb - self.loaded_mb - self.reserved_mb)

    def fits(self, request: Request) -> bool:
        if len(self.holders) >= self.slots:
            return False
        # A cap is often far above what a call uses, and a lone call crowds nobody.
        room = self.room_mb if self.holders or request.must_fit else self.total_mb
        return request.memory_mb <= room


class NeverFits(Exception):
    """The request is larger than every device that it could use."""


class LineFull(Exception):
    """The request would have to wait, and too many do already."""


class Admission:
    """Each method that changes the state returns the requests that it let in."""

    def __init__(self, pools: dict[str, Pool], max_waiting: int) -> None:
        self.pools = pools
        self.waiting: list[Request] = []
        self._max_waiting = max_waiting

    def arrive(self, request: Request) -> list[Request]:
        if not self.waiting and len(request.devices) == 1:  # The usual case, in few steps.
            pool = self.pools[device := request.devices[0]]
            if pool.fits(request):
                request.granted = device
                pool.holders.append(request)
                return [request]
        if all(request.memory_mb > self.pools[device].total_mb for device in request.devices):
            raise NeverFits
        bisect.insort(self.waiting, request, key=lambda waiter: waiter.turn)
        admitted = self._admit()
        if request.granted is None and len(self.waiting) > self._max_waiting:
            self.waiting.remove(request)
            raise LineFull
        return admitted

    def leave(self, request: Request) -> list[Request]:
        """Give back what a request holds, or its place in the line. Leaving twice is harmless."""
        place = self.waiting if request.granted is None else self.pools[request.granted].holders
        if request in place:
            place.remove(request)
        return self._admit() if self.waiting else []

    def measure(self, device: str, total_mb: float, free_mb: float) -> list[Request]:
        """Take in a reading. While calls run, their memory is in it, so it is passed over."""
        pool = self.pools[device]
        if not pool.holders:
            pool.total_mb, pool.loaded_mb = total_mb, total_mb - free_mb
        return self._admit()

    def _admit(self) -> list[Request]:
        admitted = []
        held_for_earlier: set[str] = set()
        for request in list(self.waiting):
            free = [d for d in request.devices if d not in held_for_earlier and self.pools[d].fits(request)]
            if free:
                request.granted = max(free, key=self._known_room_mb)
                self.pools[request.granted].holders.append(request)
                self.waiting.remove(request)
                admitted.append(request)
            else:
                # Small requests may not slip past, or a large one could wait for ever.
                held_for_earlier.update(d for d in request.devices if self._worth_holding(d, request))
        return admitted

    def _known_room_mb(self, device: str) -> float:
        """A device whose memory cannot be read is chosen last."""
        room_mb = self.pools[device].room_mb
        return room_mb if room_mb < math.inf else -1

    def _worth_holding(self, device: str, request: Request) -> bool:
        """Whether the request would fit there once the calls now running have left."""
        pool = self.pools[device]
        return request.memory_mb <= pool.total_mb - (pool.loaded_mb if request.must_fit else 0)
