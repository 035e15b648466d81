"""Emulates ZeroGPU's scheduler: quotas, the queue, and workers.

docs/emulator.md says which of the rules are assumptions about the real scheduler.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import psutil

from ..core.quota import TIERS, Quota, price

_IDLE_WORKER_S = 60.0
"""How long an idle worker is kept for reuse."""
_EXIT_WAIT_S = 5.0


@dataclass(frozen=True)
class Rules:
    """The emulator's settings, from the options of `gpu-dash emulate`."""

    tier: str = "free"
    quota_s: float | None = None
    cold_start_s: float = 1
    gpus: int = 2
    """The number of emulated GPUs, which is how many calls can run at once."""
    queue_timeout_s: float = 60
    max_duration_s: float = 2400
    gpu_uuids: tuple[str, ...] = ()
    """The UUIDs of the real GPUs. If there are none, the GPU is faked on the CPU."""

    def uuid_of(self, gpu: int) -> str:
        """Return the UUID for an emulated GPU. If there are fewer real GPUs, emulated GPUs share them."""
        return self.gpu_uuids[gpu % len(self.gpu_uuids)] if self.gpu_uuids else f"GPU-emulated-{gpu}"

    @property
    def daily_s(self) -> float:
        return TIERS[self.tier] if self.quota_s is None else self.quota_s


class Refusal(NamedTuple):
    reason: str
    left_s: float
    """The quota that the visitor has left."""
    wait_s: float
    """The time until the quota renews. It is negative if waiting would not help."""


@dataclass(eq=False)
class Lease:
    """A request for a GPU. It waits in the queue until `gpu` is set."""

    task: str
    visitor: str | None
    duration_s: float
    price: int
    token: str = field(default_factory=lambda: secrets.token_hex(16))
    granted: threading.Event = field(default_factory=threading.Event)
    gpu: int | None = None
    granted_at: float = 0.0
    worker: psutil.Process | None = None
    warm: bool = False


class Scheduler:
    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self._lock = threading.Lock()
        self._quotas: dict[str | None, Quota] = defaultdict(lambda: Quota(rules.daily_s))
        self._queue: list[Lease] = []
        self._active: dict[str, Lease] = {}
        self._idle_workers: dict[tuple[str, int | None], tuple[psutil.Process, float]] = {}
        self._requests = 0

    def request(self, task: str, visitor: str | None, duration_s: float, size: str | None) -> Lease | Refusal:
        """Queue a request, granting it at once if a GPU is free.

        Refuse the request if its duration exceeds the maximum, or the visitor's remaining quota.
        """
        lease, now = Lease(task, visitor, duration_s, price(size)), time.monotonic()
        with self._lock:
            self._requests += 1
            quota = self._quotas[visitor]
            if duration_s * lease.price > self.rules.max_duration_s:
                return Refusal("illegal-duration", quota.left_s(now), -1)
            if not quota.allows(duration_s * lease.price, now):
                return Refusal("quota-exceeded", quota.left_s(now), quota.renews_in_s(now))
            self._queue.append(lease)
            self._grant(now)
        return lease

    def withdraw(self, lease: Lease) -> None:
        """Cancel a request whose client has stopped waiting, even if it has just been granted."""
        with self._lock:
            if lease in self._queue:
                self._queue.remove(lease)
            elif lease.token in self._active:
                self._end(lease, keep_worker=True)

    def allow(self, token: str, pid: int) -> bool:
        """Attach a new worker to its `Lease` (its granted request), and return whether the worker may run.

        Only descendants of this process are accepted, because the scheduler may kill the worker later.
        """
        try:
            worker = psutil.Process(pid)
            if os.getpid() not in [parent.pid for parent in worker.parents()]:
                return False
        except (psutil.Error, ValueError):
            return False
        with self._lock:
            lease = self._active.get(token)
            if lease is None:  # The reservation expired before the worker had started.
                _kill(worker)
                return False
            _kill(lease.worker)
            lease.worker = worker
        if self.rules.gpu_uuids:
            self._evict_idle_workers(lease.gpu)
            # The client is not patched, so the cold start delay is added here.
            time.sleep(self.rules.cold_start_s)
        return True

    def release(self, token: str, failed: bool) -> bool:
        """End a lease, and return whether it was still active.

        The worker is kept for reuse unless it `failed`.
        """
        with self._lock:
            lease = self._active.get(token)
            if lease is not None:
                self._end(lease, keep_worker=not failed)
            return lease is not None

    def expire(self) -> None:
        """Kill the workers that have exceeded their reservation, or have been idle for too long."""
        now = time.monotonic()
        with self._lock:
            for lease in list(self._active.values()):
                if now >= lease.granted_at + lease.duration_s:
                    self._end(lease, keep_worker=False)
            for key, (worker, since) in list(self._idle_workers.items()):
                if now >= since + _IDLE_WORKER_S:
                    _kill(worker)
                    del self._idle_workers[key]

    def state(self) -> dict[str, Any]:
        with self._lock:
            return {"held": len(self._active), "waiting": len(self._queue), "requests": self._requests}

    def _evict_idle_workers(self, gpu: int | None) -> None:
        """Kill the idle workers on a real GPU, because each holds a copy of the weights in VRAM."""
        with self._lock:
            workers = [self._idle_workers.pop(key)[0] for key in list(self._idle_workers) if key[1] == gpu]
        for worker in workers:
            _kill(worker)
        psutil.wait_procs(workers, _EXIT_WAIT_S)

    def _end(self, lease: Lease, keep_worker: bool) -> None:
        """Charge the visitor for a lease, free its GPU, and grant the next request."""
        now = time.monotonic()
        del self._active[lease.token]
        self._quotas[lease.visitor].charge((now - lease.granted_at) * lease.price, now)
        if keep_worker and lease.worker is not None:
            self._idle_workers[lease.task, lease.gpu] = lease.worker, now
        else:
            _kill(lease.worker)
        self._grant(now)

    def _grant(self, now: float) -> None:
        """Give the free GPUs to queued requests. Prefer a GPU with an idle worker for the same function."""
        while self._queue and len(self._active) < self.rules.gpus:
            lease = self._queue.pop(0)
            taken = {other.gpu for other in self._active.values()}
            free = [gpu for gpu in range(self.rules.gpus) if gpu not in taken]
            # Prefer the GPU with the fewest idle workers, because a new worker kills those on its GPU.
            if self.rules.gpu_uuids:
                free.sort(key=[gpu for _, gpu in self._idle_workers].count)
            lease.gpu = next((gpu for gpu in free if (lease.task, gpu) in self._idle_workers), free[0])
            lease.worker, _ = self._idle_workers.pop((lease.task, lease.gpu), (None, 0))
            lease.warm, lease.granted_at = lease.worker is not None, now
            self._active[lease.token] = lease
            lease.granted.set()


def _kill(worker: psutil.Process | None) -> None:
    if worker is not None:
        with contextlib.suppress(psutil.Error):  # psutil also raises if another process now has the pid.
            worker.kill()
