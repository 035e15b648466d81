"""Memory that a process has been promised on a card, and that NVML may not show yet.

Each claim is a small file. Whoever places work reads the claims and adds its own under one lock, so two
never take the same gap. A claim counts only while its process lives and its time lasts.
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

_CLOCK_STEP_S = 3
"""A process's start is worked out from the time of boot, which moves when the clock is set."""
_CONTEXT_MB = 2048
"""The driver's own memory and one CUDA context take less than this."""


class Process(NamedTuple):
    """An id alone would come to stand for another process."""

    pid: int
    born_at: float

    @classmethod
    def from_pid(cls, pid: int) -> Process:
        return cls(pid, psutil.Process(pid).create_time())

    def alive(self) -> psutil.Process | None:
        with contextlib.suppress(psutil.Error, ValueError, OverflowError):
            found = psutil.Process(self.pid)
            if abs(found.create_time() - self.born_at) < _CLOCK_STEP_S and found.status() != "zombie":
                return found
        return None

    def used_mb(self, card: Reading) -> float:
        """With its descendants. It is 0 in a container, where NVML's ids are not ours."""
        with contextlib.suppress(psutil.Error):
            if card.processes and (found := self.alive()) is not None:
                family = {self.pid, *(child.pid for child in found.children(recursive=True))}
                return sum(mb for pid, mb in card.processes if pid in family)
        return 0


class Claim(NamedTuple):
    name: str
    """Unique among its owner's."""
    uuid: str
    memory_mb: float
    until: float
    owner: Process
    user: Process | None
    """What this has allocated on the card is no longer owed."""

    def owed_mb(self, card: Reading) -> float:
        return max(0, self.memory_mb - (self.user.used_mb(card) if self.user else 0))


class Claims:
    def __init__(self, settings: Settings) -> None:
        # A home may be on a disk that several machines share.
        self.folder = settings._claims_home() / "claims" / re.sub(r"[^\w-]", "_", platform.node() or "local")

    @contextlib.contextmanager
    def locked(self, wait_s: float = 30) -> Iterator[None]:
        """Raises OSError, of which a timeout is one."""
        import filelock

        self.folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self.folder / "lock", timeout=wait_s):
            yield

    def read(self) -> list[Claim]:
        """Under the lock. Those that no longer count are deleted."""
        live = []
        for path in self.folder.glob("*.json"):
            claim = _parse(path)
            if claim is not None and time.time() < claim.until and claim.owner.alive():
                live.append(claim)
            else:
                with contextlib.suppress(OSError):
                    path.unlink()
        return live

    def of_others(self) -> list[Claim]:
        """Not this process's own, nor those that were made for the job or command that it is a part of."""
        claims, me = self.read(), os.getpid()
        family = {me, *(parent.pid for parent in psutil.Process().parents())} if claims else {me}
        return [c for c in claims if c.owner.pid != me and (c.user is None or c.user.pid not in family)]

    def add(self, claim: Claim) -> None:
        """Under the lock. It replaces one of the same owner and name."""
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


def occupancy(card: Reading, claims: Sequence[Claim], allocated_mb: float = 0) -> Occupancy | None:
    """`allocated_mb` is what the asker's own reservations have taken. `None` if the card cannot be read."""
    if card.total_mb is None or card.free_mb is None:
        return None
    here = [claim for claim in claims if claim.uuid == card.uuid]
    # A user with several claims, such as a test in a job, is owed the largest.
    largest = {claim.user or claim: claim for claim in sorted(here, key=lambda claim: claim.memory_mb)}
    owed_mb = sum(claim.owed_mb(card) for claim in largest.values())
    own = [mb for pid, mb in card.processes if _is_ours(pid)]
    # In a container NVML's ids are not ours, and one of them is this process if it has started CUDA.
    contexts = len(own) or cuda.initialised_torch() is not None
    others_mb = (card.used_mb or 0) - max(card.own_mb or 0, sum(own))
    has_others = len(card.processes) > contexts or others_mb > _CONTEXT_MB
    return Occupancy(card.total_mb - card.free_mb - allocated_mb + owed_mb, bool(here), has_others)


def _is_ours(pid: int) -> bool:
    """This process, or one of its workers."""
    with contextlib.suppress(psutil.Error, ValueError):
        return os.getpid() in (pid, psutil.Process(pid).ppid())
    return False
