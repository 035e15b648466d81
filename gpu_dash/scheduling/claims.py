"""Lets processes claim GPU memory that they are about to allocate, and that NVML does not show yet.

Each claim is a small file. A process that picks a GPU reads the claims and adds its own while it holds one
file lock, so two processes never count on the same free memory. A claim ends when it expires or when its
owner exits.
"""

from __future__ import annotations

import contextlib
import json
import os
import platform
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from ..config.settings import Settings
from ..devices import cuda
from ..devices.base import Reading
from .admission import Occupancy

_START_TIME_TOLERANCE_S = 3
"""How far two readings of a process's start time may differ, and still identify the same process.

The start time is computed from the boot time, which shifts when the system clock is set.
"""
_CONTEXT_MB = 2048
"""An upper limit on the VRAM that the driver and one CUDA context take together."""


class Process(NamedTuple):
    """Identifies a process by its pid and start time, because the system reuses pids."""

    pid: int
    born_at: float

    @classmethod
    def from_pid(cls, pid: int) -> Process:
        return cls(pid, psutil.Process(pid).create_time())

    def alive(self) -> psutil.Process | None:
        """Return the process if it is still running, else `None`."""
        with contextlib.suppress(psutil.Error, ValueError, OverflowError):
            found = psutil.Process(self.pid)
            if (
                abs(found.create_time() - self.born_at) < _START_TIME_TOLERANCE_S
                and found.status() != "zombie"
            ):
                return found
        return None

    def used_mb(self, gpu: Reading) -> float:
        """Return the VRAM that the process and its descendants use on the GPU.

        In a container this is 0, because NVML reports the host's pids, which do not match the container's
        pids.
        """
        with contextlib.suppress(psutil.Error):
            if gpu.processes and (found := self.alive()) is not None:
                pids = {self.pid, *(child.pid for child in found.children(recursive=True))}
                return sum(mb for pid, mb in gpu.processes if pid in pids)
        return 0


class Claim(NamedTuple):
    """A claim on memory of the GPU `uuid`. Its field names are the keys in the claim's file."""

    name: str
    """A name that is unique among the owner's claims."""
    uuid: str
    memory_mb: float
    until: float
    """When the claim expires, as a Unix time."""
    owner: Process
    """The claim ends when this process exits."""
    user: Process | None
    """The process that will allocate the claimed GPU memory."""

    def unallocated_mb(self, gpu: Reading) -> float:
        """Return the part of the claim that the `user` process has not allocated yet."""
        return max(0, self.memory_mb - (self.user.used_mb(gpu) if self.user else 0))


class Claims:
    """The folder of this machine's claims."""

    def __init__(self, settings: Settings) -> None:
        # Each machine has its own folder, because several machines may share the disk.
        self.folder = settings._claims_home() / "claims" / re.sub(r"[^\w-]", "_", platform.node() or "local")

    @contextlib.contextmanager
    def locked(self, wait_s: float = 30) -> Iterator[None]:
        """Hold the lock on the claims. Raises OSError if that fails or times out."""
        import filelock

        self.folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self.folder / "lock", timeout=wait_s):
            yield

    def read(self) -> list[Claim]:
        """Return the valid claims, and delete the invalid claims' files. The caller must hold the lock."""
        live = []
        for path in self.folder.glob("*.json"):
            claim = _parse(path)
            if claim is not None and time.time() < claim.until and claim.owner.alive():
                live.append(claim)
            else:
                with contextlib.suppress(OSError):
                    path.unlink()
        return live

    def read_others(self) -> list[Claim]:
        """Return the claims of other processes. The caller must hold the lock.

        If this process is part of a job or a `gpu-dash run` command, the claims made for that job or command
        are left out, because this process may use that memory.
        """
        claims, own_pid = self.read(), os.getpid()
        self_and_ancestors = (
            {own_pid, *(parent.pid for parent in psutil.Process().parents())} if claims else {own_pid}
        )
        return [
            c
            for c in claims
            if c.owner.pid != own_pid and (c.user is None or c.user.pid not in self_and_ancestors)
        ]

    def add(self, claim: Claim) -> None:
        """Write a claim, replacing any claim with the same owner and name. The caller must hold the lock."""
        self._path(claim).write_text(json.dumps(claim._asdict()))

    def drop(self, claim: Claim) -> None:
        with contextlib.suppress(OSError):
            self._path(claim).unlink()

    def _path(self, claim: Claim) -> Path:
        return self.folder / f"{claim.owner.pid}-{claim.name}.json"


def _parse(path: Path) -> Claim | None:
    try:
        raw = json.loads(path.read_bytes())
        owner, user = (pair and Process(int(pair[0]), float(pair[1])) for pair in (raw["owner"], raw["user"]))
        numbers = float(raw["memory_mb"]), float(raw["until"])
        return Claim(str(raw["name"]), str(raw["uuid"]), *numbers, Process(*owner), user or None)
    except (OSError, ValueError, TypeError, LookupError, OverflowError):
        return None


def occupancy(gpu: Reading, claims: Sequence[Claim], allocated_mb: float = 0) -> Occupancy | None:
    """Return how much of the GPU is in use or claimed, or `None` if its memory cannot be read.

    `allocated_mb` is the memory that the caller's own admitted requests have already allocated. It is
    subtracted, because the caller counts those requests separately.
    """
    if gpu.total_mb is None or gpu.free_mb is None:
        return None
    on_this_gpu = [claim for claim in claims if claim.uuid == gpu.uuid]
    # If several claims have the same `user` process, as for a test in a job, only the largest claim counts.
    largest = {claim.user or claim: claim for claim in sorted(on_this_gpu, key=lambda claim: claim.memory_mb)}
    unallocated_mb = sum(claim.unallocated_mb(gpu) for claim in largest.values())
    own_sizes_mb = [mb for pid, mb in gpu.processes if _is_self_or_child(pid)]
    # In a container no pid matches, because NVML reports the host's pids. If this process has initialised
    # CUDA, one of the listed processes is this one.
    own_contexts = len(own_sizes_mb) or cuda.initialised_torch() is not None
    others_mb = (gpu.used_mb or 0) - max(gpu.own_mb or 0, sum(own_sizes_mb))
    has_others = len(gpu.processes) > own_contexts or others_mb > _CONTEXT_MB
    return Occupancy(
        gpu.total_mb - gpu.free_mb - allocated_mb + unallocated_mb, bool(on_this_gpu), has_others
    )


def _is_self_or_child(pid: int) -> bool:
    """Return whether the pid is this process or one of its children, such as a worker."""
    with contextlib.suppress(psutil.Error, ValueError):
        return os.getpid() in (pid, psutil.Process(pid).ppid())
    return False
