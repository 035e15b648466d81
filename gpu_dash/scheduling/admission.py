"""The queue's rules: which request runs next, and on which device.

This is a pure state machine. The caller does the locking and supplies the times.
"""

from __future__ import annotations

import bisect
import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..core.records import PRIORITIES, Priority

AGEING_S = 10.0
"""A request gains one priority level for each wait of this many seconds, so low priority cannot starve."""
MARGIN = 0.15
"""The fraction of a GPU's memory that must stay free when gpu_dash picks a GPU that other work uses."""


@dataclass(eq=False)
class Request:
    """A request for memory and a slot on one device. A device's slots limit how many calls run at once."""

    id: str
    priority: Priority
    memory_mb: float
    devices: tuple[str, ...]
    """The devices that the request can run on."""
    arrived_at: float
    must_fit: bool = False
    """If true, the request waits until `memory_mb` is really free. If false, `memory_mb` is only a cap.

    It is true when the GPU is picked automatically, which this module calls placing.
    """
    alone: bool = False
    """If true, the request needs a GPU with no other running request, and no claim by another process."""
    granted: str | None = None
    """The device that the request was given, or `None` while it waits."""
    holds_slot: bool = True
    """False once the call is stuck (stopped, but still running). It then holds its memory but no slot."""

    @property
    def queue_order(self) -> float:
        """The request's sort key in the queue: its arrival time, made later for a lower priority."""
        return self.arrived_at + AGEING_S * PRIORITIES.index(self.priority)


class Occupancy(NamedTuple):
    """How much of a GPU is taken, apart from the memory that this process's running requests reserve."""

    taken_mb: float = 0
    """The memory that is in use, or claimed by other processes."""
    is_claimed: bool = False
    """True if another process has claimed memory on the GPU (see the `claims` module)."""
    has_others: bool = False
    """True if other processes use the GPU."""


@dataclass
class Pool:
    """One device's slots and memory."""

    slots: float
    total_mb: float = math.inf
    loaded_mb: float = 0
    """The memory that weights and other processes took at the last reading with no call running."""
    holders: list[Request] = field(default_factory=list)
    """The requests that are running on the device."""
    occupancy: Occupancy | None = None
    """How much of the GPU was in use or claimed at the latest reading.

    It is `None` if the GPU's memory cannot be read, and then the GPU is never picked automatically.
    """
    budget_mb: float = math.inf
    """The most memory that this process may reserve on the device, on top of its weights."""
    idle_occupancy: Occupancy | None = None
    """The latest occupancy that was read with no call running."""

    def update_occupancy(self, occupancy: Occupancy | None) -> None:
        self.occupancy = occupancy
        if not self.holders:
            self.idle_occupancy = occupancy

    def max_request_mb(self, request: Request) -> float:
        """Return the most memory that the device could ever give to the request."""
        return min(self.total_mb, self.budget_mb) if request.must_fit else self.total_mb

    @property
    def reserved_mb(self) -> float:
        return sum(holder.memory_mb for holder in self.holders)

    @property
    def room_mb(self) -> float:
        """The memory available to a call that must run on this device."""
        return max(0, min(self.total_mb - self.loaded_mb, self.budget_mb) - self.reserved_mb)

    @property
    def placement_room_mb(self) -> float:
        """The memory available to a `must_fit` request. It is negative if less than `MARGIN` is free."""
        if self.occupancy is None:
            return -math.inf
        is_shared = self.holders or self.occupancy.is_claimed or self.occupancy.has_others
        free_mb = self.total_mb * (1 - MARGIN if is_shared else 1) - self.occupancy.taken_mb
        return min(free_mb, self.budget_mb) - self.reserved_mb

    def fits(self, request: Request) -> bool:
        """Return whether the device has a free slot and enough memory for the request now."""
        if len(self.holders) >= self.slots and sum(h.holds_slot for h in self.holders) >= self.slots:
            return False
        if not request.must_fit:
            # Here `memory_mb` is a cap, which is often far above what the call uses. So for a call that runs
            # alone, it only has to fit the device's total memory, not its free memory.
            return request.memory_mb <= (self.room_mb if self.holders else self.total_mb)
        if self.occupancy is not None and request.alone and (self.holders or self.occupancy.is_claimed):
            return False
        return request.memory_mb <= self.placement_room_mb and not any(other.alone for other in self.holders)

    def still_fits(self, request: Request) -> bool:
        """Return whether a request that was already admitted still fits in memory, by the latest reading."""
        others = [holder for holder in self.holders if holder is not request]
        return replace(self, holders=others, slots=math.inf).fits(request)

    def count(self, memory_mb: float, max_count: int) -> int:
        """Return how many requests of this size could be placed on the device at once, up to `max_count`."""
        trial = replace(self, holders=[], slots=max_count)
        request = Request("", "normal", memory_mb, (), 0, must_fit=True)
        while trial.fits(request):
            trial.holders.append(request)
        return len(trial.holders)


class NeverFits(Exception):
    """The request is larger than every device that it could use."""


class QueueFull(Exception):
    """The request would have to wait, and the queue is full."""


class Admission:
    """The queue and the devices' pools.

    `arrive`, `leave` and `admit` return the requests that they admitted.
    """

    def __init__(self, pools: dict[str, Pool], max_waiting: float) -> None:
        self.pools = pools
        self.waiting: list[Request] = []
        self.max_waiting = max_waiting

    def arrive(self, request: Request) -> list[Request]:
        """Admit a new request or add it to the queue. Raises NeverFits or QueueFull."""
        if not self.waiting and len(request.devices) == 1:  # A fast path for the usual case.
            pool = self.pools[device := request.devices[0]]
            if pool.fits(request):
                request.granted = device
                pool.holders.append(request)
                return [request]
        if all(request.memory_mb > self.pools[device].max_request_mb(request) for device in request.devices):
            raise NeverFits
        bisect.insort(self.waiting, request, key=lambda waiter: waiter.queue_order)
        admitted = self.admit()
        if request.granted is None and len(self.waiting) > self.max_waiting:
            self.waiting.remove(request)
            raise QueueFull
        return admitted

    def leave(self, request: Request) -> list[Request]:
        """Release the request's slot and memory, or remove it from the queue. Doing so twice is harmless."""
        requests = self.waiting if request.granted is None else self.pools[request.granted].holders
        if request in requests:
            requests.remove(request)
        return self.admit() if self.waiting else []

    def measure(self, device: str, total_mb: float, free_mb: float) -> None:
        """Record a device's memory.

        The reading is ignored while calls run, because it includes their memory.
        """
        pool = self.pools[device]
        if not pool.holders:
            pool.total_mb, pool.loaded_mb = total_mb, total_mb - free_mb

    def admit(self) -> list[Request]:
        """Admit the waiting requests that fit, in queue order.

        Call this after a pool is measured or changed.
        """
        admitted = []
        kept_for_earlier: set[str] = set()
        for request in list(self.waiting):
            free = [d for d in request.devices if d not in kept_for_earlier and self.pools[d].fits(request)]
            if free:
                request.granted = max(free, key=self._preference)
                self.pools[request.granted].holders.append(request)
                self.waiting.remove(request)
                admitted.append(request)
            else:
                # Do not give these devices to later requests, or small requests could starve a large request.
                kept_for_earlier.update(d for d in request.devices if self._fits_when_idle(d, request))
        return admitted

    def _preference(self, device: str) -> tuple[float, int]:
        """Return a sort key that prefers the most free memory, and then the fewest running requests."""
        pool = self.pools[device]
        return pool.placement_room_mb, -len(pool.holders)

    def _fits_when_idle(self, device: str, request: Request) -> bool:
        """Return whether the request would fit on the device once the calls running there have ended."""
        pool = self.pools[device]
        if not request.must_fit:
            return request.memory_mb <= pool.total_mb
        if pool.occupancy is None or not pool.holders:
            return False
        # Try both readings. The latest reading may include the running calls' memory. The reading with no
        # call running may include memory that has been freed since.
        seen = pool.occupancy, pool.idle_occupancy
        return any(replace(pool, holders=[], occupancy=occupancy).fits(request) for occupancy in seen)
