"""Queues one manager's calls, admits them when there is room (a slot and memory), and releases them."""

from __future__ import annotations

import math
import threading
from typing import NamedTuple, Protocol

from ..core import failures
from ..core.call import Call
from ..core.failures import Failure
from ..devices import cuda, cuda_meter
from ..devices.base import Reading
from ..limits import watchdog
from . import claims
from .admission import Admission, NeverFits, Pool, QueueFull, Request

FALLBACK_POOL = "fallback"
"""The name of the pool in which CPU `fallback` functions run.

It has its own slots, so a fallback does not wait for the same slots that its call could not get.
"""


class Listener(Protocol):
    """Is notified when a submitted call is admitted or refused.

    Its methods may be called on any thread, with no lock held.
    """

    def on_admitted(self, device: str, at_once: bool) -> None:
        """Start the call.

        This method may block only if `at_once` is true, because only then is it sure to run on the thread
        that submitted the call.
        """

    def on_refused(self, failure: Failure) -> None: ...


class _Entry(NamedTuple):
    call: Call
    request: Request
    listener: Listener
    give_up_at: float


class Dispatcher:
    """A thread-safe wrapper around `Admission`, which also refuses calls that have waited too long."""

    def __init__(self, devices: list[str]) -> None:
        self.claims: list[claims.Claim] = []
        """The memory claims of other processes, as last read."""
        self._admission = Admission({name: Pool(0) for name in (*devices, FALLBACK_POOL)}, 0)
        self._lock = threading.Lock()
        self._entries: dict[str, _Entry] = {}
        self._gpus: list[Reading] = []
        self._budget_mb = math.inf
        self._weights_mb: dict[str, float] = {}

    def submit(
        self, call: Call, listener: Listener, devices: tuple[str, ...], give_up_at: float, must_fit: bool
    ) -> None:
        """Queue a call for any of `devices`. Once admitted, it holds a slot and memory until `release`."""
        spec = call.spec
        request = Request(call.id, spec.priority, spec.memory_mb or 0, devices, call.made_at, must_fit)
        try:
            with self._lock:
                admitted = self._admission.arrive(request)
                self._entries[call.id] = _Entry(call, request, listener, give_up_at)
                if request.granted is None:
                    watchdog.watch(self._check_waiting)
        except NeverFits:
            largest = max(self._admission.pools[device].total_mb for device in devices)
            why = f"reserves {request.memory_mb:g} MB, but the device has {largest:.0f} MB in all."
            if request.memory_mb <= largest:
                why = f"reserves {request.memory_mb:g} MB, more than max_memory_gb leaves beside the weights."
            self._refuse(
                call, listener, f"{why} Ask for less, or lower its priority's ceiling in the settings."
            )
        except QueueFull:
            why = "was refused, as too many calls are waiting. GPU_DASH_MAX_WAITING sets the limit."
            self._refuse(call, listener, why)
        else:
            self._notify_admitted(admitted, at_once=admitted == [request])

    def release(self, call: Call) -> None:
        with self._lock:
            entry = self._entries.pop(call.id, None)
            admitted = [] if entry is None else self._admission.leave(entry.request)
        self._notify_admitted(admitted)

    def measure(self, readings: list[Reading]) -> None:
        """Update the pools from new device readings, and admit any queued calls that now fit."""
        gpus = [reading for reading in readings if reading.device != "cpu"]
        with self._lock:
            allocated = {gpu.device: self._allocated_mb(gpu.device) for gpu in gpus}
        occupancy = {gpu.device: claims.occupancy(gpu, self.claims, allocated[gpu.device]) for gpu in gpus}
        with self._lock:
            self._gpus = gpus
            for reading in readings:
                for name in self._pools_on(reading.device):
                    if reading.total_mb is not None:
                        free_mb = reading.total_mb if reading.free_mb is None else reading.free_mb
                        self._admission.measure(name, reading.total_mb, free_mb)
                    if reading.device in occupancy:
                        pool = self._admission.pools[name]
                        pool.update_occupancy(occupancy[name])
                        if not pool.holders:
                            self._weights_mb[name] = cuda.allocated_mb(cuda.index_of(name))
                        pool.budget_mb = self._budget_mb - self._weights_mb.get(name, 0)
            self._free_stuck_slots()
            admitted = self._admission.admit()
        self._notify_admitted(admitted)

    def configure(self, slots: float, fallback_slots: float, max_waiting: int, budget_mb: float) -> None:
        """Set the limits on slots, queue length and memory. They take full effect at the next `measure`."""
        with self._lock:
            self._admission.max_waiting, self._budget_mb = max_waiting, budget_mb
            for name, pool in self._admission.pools.items():
                pool.slots = fallback_slots if name == FALLBACK_POOL else slots

    def readable_gpus(self) -> list[str]:
        """Return the GPUs whose memory can be read. Only those GPUs are picked automatically."""
        with self._lock:
            return [name for name, pool in self._admission.pools.items() if pool.occupancy is not None]

    def has_placed_calls(self) -> bool:
        """Return whether any queued or admitted call lets gpu_dash pick its GPU."""
        with self._lock:
            return any(entry.request.must_fit for entry in self._entries.values())

    def still_fits(self, call: Call) -> bool:
        """Return whether an admitted call still fits on its GPU, according to the latest readings."""
        with self._lock:
            request = None if (entry := self._entries.get(call.id)) is None else entry.request
            return bool(
                request and request.granted and self._admission.pools[request.granted].still_fits(request)
            )

    def unallocated_reservations(self) -> list[tuple[Reading, float]]:
        """Return each GPU that gpu_dash picked for a running call, with its reserved but unallocated MB."""
        with self._lock:
            pools = [(gpu, self._admission.pools.get(gpu.device)) for gpu in self._gpus]
            return [
                (gpu, pool.reserved_mb - self._allocated_mb(gpu.device))
                for gpu, pool in pools
                if pool is not None and any(holder.must_fit for holder in pool.holders)
            ]

    def _allocated_mb(self, device: str) -> float:
        """Return how much of the reserved memory on a GPU is already allocated, and so is counted by NVML."""
        held = [entry for entry in self._entries.values() if entry.request.granted == device]
        if not held:
            return 0
        in_process = [entry.request.memory_mb for entry in held if not entry.call.in_worker]
        # Calls in this process are measured together. If any of them reserved no memory, it is unknown how
        # much of the total the other calls allocated, so count 0.
        in_process_mb = (
            min(sum(in_process), cuda_meter.allocated_by_calls_mb(cuda.index_of(device)))
            if in_process and all(in_process)
            else 0
        )
        in_workers = (min(e.request.memory_mb, e.call.status.used_mb or 0) for e in held if e.call.in_worker)
        return in_process_mb + sum(in_workers)

    def calls(self) -> list[Call]:
        """Return every call that is queued or admitted, oldest first."""
        with self._lock:
            return [entry.call for entry in self._entries.values()]

    def reserved_mb(self, device: str) -> float:
        with self._lock:
            return sum(self._admission.pools[pool].reserved_mb for pool in self._pools_on(device))

    def _pools_on(self, device: str) -> list[str]:
        return [pool for pool in self._admission.pools if _device_of(pool) == device]

    def _notify_admitted(self, admitted: list[Request], at_once: bool = False) -> None:
        for request in admitted:
            entry = self._entries.get(request.id)  # The entry is gone if the call has already been released.
            if entry is not None and request.granted is not None:
                entry.listener.on_admitted(_device_of(request.granted), at_once)

    def _free_stuck_slots(self) -> bool:
        """Free the slots of stuck calls (stopped, but still running), and return whether any were freed."""
        holders = (holder for pool in self._admission.pools.values() for holder in pool.holders)
        stuck = [h for h in holders if h.holds_slot and self._entries[h.id].call.status.stuck_at is not None]
        for request in stuck:
            request.holds_slot = False
        return bool(stuck)

    def _check_waiting(self, now: float) -> None:
        """Refuse the queued calls that have waited too long or been cancelled.

        The watchdog thread calls this method regularly while any call is queued.
        """
        refused = []
        with self._lock:
            admitted = self._admission.admit() if self._free_stuck_slots() else []
            for request in list(self._admission.waiting):
                entry = self._entries[request.id]
                if request.granted is None and (entry.call.has_result or now >= entry.give_up_at):
                    del self._entries[request.id]
                    admitted += self._admission.leave(request)
                    refused.append(entry)
            if not self._admission.waiting:
                watchdog.unwatch(self._check_waiting)
        self._notify_admitted(admitted)
        for call, request, listener, give_up_at in refused:
            waited = f"found no room within {round(give_up_at - call.made_at, 3):g} s."
            advice = "GPU_DASH_MAX_WAIT_S and GPU_DASH_MAX_CONCURRENT set the wait and the number of slots."
            if request.must_fit:
                advice = f"It needs {request.memory_mb:g} MB and a slot. "
                advice += "To wait longer, raise GPU_DASH_MAX_WAIT_S, or wait=… in acquire_resources."
            self._refuse(call, listener, f"{waited} {advice}")

    def _refuse(self, call: Call, listener: Listener, why: str) -> None:
        if stuck := [other.spec.name for other in self.calls() if other.admitted and other.has_result]:
            why += (
                f" Room is held by stopped calls that have not ended: {len(stuck)}, such as {stuck[0]}. "
                "Their tracebacks in the Stats tab show what they wait for."
            )
        listener.on_refused(failures.busy(f"{call.spec.name} {why}"))


def _device_of(pool: str) -> str:
    return "cpu" if pool == FALLBACK_POOL else pool
