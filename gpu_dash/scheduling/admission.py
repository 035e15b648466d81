"""Who may run, where, and who is next. A pure state machine: its owner supplies the lock and the clock."""

from __future__ import annotations

import bisect
import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..core.records import PRIORITIES, Priority

AGEING_S = 10.0
"""Waiting this long is worth one step of priority, so that low priority cannot starve."""
MARGIN = 0.15
"""This share of a card is left free by whoever is placed on it beside another user."""


@dataclass(eq=False)
class Request:
    id: str
    priority: Priority
    memory_mb: float
    devices: tuple[str, ...]
    """Any of these will do."""
    arrived_at: float
    must_fit: bool = False
    """It is being placed, so its memory is a need and not just a cap: it waits until that much is free."""
    alone: bool = False
    """It shares its card with no other request or claim."""
    granted: str | None = None
    holds_slot: bool = True
    """False once its call is stuck. It then holds only its memory."""

    @property
    def turn(self) -> float:
        return self.arrived_at + AGEING_S * PRIORITIES.index(self.priority)


class Occupancy(NamedTuple):
    """What stands in the way of placing work on a card, besides its holders' reservations."""

    taken_mb: float = 0
    """In use, or claimed by other processes."""
    is_claimed: bool = False
    has_others: bool = False
    """Other processes use it."""


@dataclass
class Pool:
    """One device's slots and memory."""

    slots: float
    total_mb: float = math.inf
    loaded_mb: float = 0
    """Taken by weights and other processes, as last measured with no call running."""
    holders: list[Request] = field(default_factory=list)
    occupancy: Occupancy | None = None
    """As last seen. A card whose memory cannot be read has none, and nothing is placed on it."""
    budget_mb: float = math.inf
    """What this process may reserve here, beyond its weights."""
    idle_occupancy: Occupancy | None = None
    """As last seen with no call running."""

    def see(self, occupancy: Occupancy | None) -> None:
        self.occupancy = occupancy
        if not self.holders:
            self.idle_occupancy = occupancy

    def most_mb(self, request: Request) -> float:
        return min(self.total_mb, self.budget_mb) if request.must_fit else self.total_mb

    @property
    def reserved_mb(self) -> float:
        return sum(holder.memory_mb for holder in self.holders)

    @property
    def room_mb(self) -> float:
        """For a call that has to run here."""
        return max(0, min(self.total_mb - self.loaded_mb, self.budget_mb) - self.reserved_mb)

    @property
    def placing_room_mb(self) -> float:
        """For one that could go elsewhere. It is negative once the margin is used up."""
        if self.occupancy is None:
            return -math.inf
        is_shared = self.holders or self.occupancy.is_claimed or self.occupancy.has_others
        free_mb = self.total_mb * (1 - MARGIN if is_shared else 1) - self.occupancy.taken_mb
        return min(free_mb, self.budget_mb) - self.reserved_mb

    def fits(self, request: Request) -> bool:
        if len(self.holders) >= self.slots and sum(h.holds_slot for h in self.holders) >= self.slots:
            return False
        if not request.must_fit:
            # A cap is often far above what a call uses, and a lone call crowds nobody.
            return request.memory_mb <= (self.room_mb if self.holders else self.total_mb)
        if self.occupancy is not None and request.alone and (self.holders or self.occupancy.is_claimed):
            return False
        return request.memory_mb <= self.placing_room_mb and not any(other.alone for other in self.holders)

    def still_fits(self, request: Request) -> bool:
        """Whether one that was granted would be again, by what is known now."""
        others = [holder for holder in self.holders if holder is not request]
        return replace(self, holders=others, slots=math.inf).fits(request)

    def count(self, memory_mb: float, most: int) -> int:
        """How many requests of this size would be placed here at once."""
        trial, request = replace(self, holders=[], slots=most), Request("", "normal", memory_mb, (), 0, True)
        while trial.fits(request):
            trial.holders.append(request)
        return len(trial.holders)


class NeverFits(Exception):
    """The request is larger than every device that it could use."""


class QueueFull(Exception):
    """The request would have to wait, and too many do already."""


class Admission:
    """Each method that changes the state returns the requests that it let in."""

    def __init__(self, pools: dict[str, Pool], max_waiting: float) -> None:
        self.pools = pools
        self.waiting: list[Request] = []
        self.max_waiting = max_waiting

    def arrive(self, request: Request) -> list[Request]:
        if not self.waiting and len(request.devices) == 1:  # The usual case, in few steps.
            pool = self.pools[device := request.devices[0]]
            if pool.fits(request):
                request.granted = device
                pool.holders.append(request)
                return [request]
        if all(request.memory_mb > self.pools[device].most_mb(request) for device in request.devices):
            raise NeverFits
        bisect.insort(self.waiting, request, key=lambda waiter: waiter.turn)
        admitted = self.admit()
        if request.granted is None and len(self.waiting) > self.max_waiting:
            self.waiting.remove(request)
            raise QueueFull
        return admitted

    def leave(self, request: Request) -> list[Request]:
        """Give back what a request holds, or its place in the line. Leaving twice is harmless."""
        place = self.waiting if request.granted is None else self.pools[request.granted].holders
        if request in place:
            place.remove(request)
        return self.admit() if self.waiting else []

    def measure(self, device: str, total_mb: float, free_mb: float) -> None:
        """Take in a reading. While calls run, their memory is in it, so it is passed over."""
        pool = self.pools[device]
        if not pool.holders:
            pool.total_mb, pool.loaded_mb = total_mb, total_mb - free_mb

    def admit(self) -> list[Request]:
        """Due after the pools have been measured or changed."""
        admitted = []
        held_for_earlier: set[str] = set()
        for request in list(self.waiting):
            free = [d for d in request.devices if d not in held_for_earlier and self.pools[d].fits(request)]
            if free:
                request.granted = max(free, key=self._preference)
                self.pools[request.granted].holders.append(request)
                self.waiting.remove(request)
                admitted.append(request)
            else:
                # Small requests may not slip past, or a large one could wait for ever.
                held_for_earlier.update(d for d in request.devices if self._worth_holding(d, request))
        return admitted

    def _preference(self, device: str) -> tuple[float, int]:
        pool = self.pools[device]
        return pool.placing_room_mb, -len(pool.holders)

    def _worth_holding(self, device: str, request: Request) -> bool:
        """Whether the request would fit there once the calls now running have left."""
        pool = self.pools[device]
        if not request.must_fit:
            return request.memory_mb <= pool.total_mb
        if pool.occupancy is None or not pool.holders:
            return False
        # What is seen now may include those calls, and what was seen before may have gone since.
        seen = pool.occupancy, pool.idle_occupancy
        return any(replace(pool, holders=[], occupancy=occupancy).fits(request) for occupancy in seen)
