"""Picks a GPU with enough free memory for work that runs outside the app: a command, a job or a test."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence

from ..config.settings import Settings
from ..devices import cuda, inventory, nvml
from ..devices.base import Reading
from ..errors import GPUDashError, ResourcesUnavailable
from .admission import Admission, Pool, Request
from .claims import Claim, Claims, Process, occupancy

POLL_S = 0.25
_DRIVER_OVERHEAD_MB = 768
"""On a GPU with no processes, used memory up to this size is assumed to be the driver's, and never freed."""


class GPUPicker:
    """Picks among the visible GPUs, or among the indices or UUIDs in `only`.

    On a GPU that other processes use, a fraction of the memory (`admission.MARGIN`) must stay free. With
    `claims_only`, a process counts as using the GPU only if it has claimed memory there.
    """

    def __init__(
        self,
        settings: Settings,
        only: Sequence[str] | None = None,
        slots: float = math.inf,
        claims_only: bool = False,
    ) -> None:
        visible = nvml.visible_gpus()
        if not visible:
            raise ResourcesUnavailable(inventory.explain_no_gpu())
        chosen = visible if only is None else [_find_gpu(name, visible) for name in only]
        self.readings = {gpu.device: gpu for gpu in chosen if gpu.total_mb is not None and gpu.uuid}
        if not self.readings:
            names = ", ".join(f"{gpu.device} ({gpu.name})" for gpu in chosen)
            raise ResourcesUnavailable(
                f"NVML cannot read the memory or the UUID of {names}, so there is none to pick."
            )
        self.claims = Claims(settings)
        pools = {device: Pool(slots, gpu.total_mb or 0) for device, gpu in self.readings.items()}
        self.admission = Admission(pools, math.inf)
        self._claims_only = claims_only
        self._largest_mb = max(map(_usable_mb, self.readings.values()))

    def too_large(self, memory_mb: float) -> str | None:
        """Return an error message if no GPU could ever have this much free memory, else `None`."""
        if memory_mb <= self._largest_mb:
            return None
        return f"It needs {memory_mb:,g} MB, and the largest GPU has {self._largest_mb:,.0f} MB to give."

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the lock on the claims. Raises GPUDashError if their folder cannot be used."""
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self.claims.locked())
            except OSError as error:
                raise GPUDashError(
                    f"The claims in {self.claims.folder} cannot be used: {error}. "
                    "GPU_DASH_HOME chooses another folder."
                ) from None
            yield

    def refresh(
        self, others: Sequence[Claim], allocated_mb: Callable[[Reading], float] = lambda gpu: 0
    ) -> None:
        """Read the GPUs again, and update their free memory with `others`, the other processes' claims.

        `allocated_mb` returns the memory that the caller's own requests have already allocated on a GPU.
        """
        for gpu in nvml.visible_gpus():
            if (pool := self.admission.pools.get(gpu.device)) is not None:
                self.readings[gpu.device] = gpu
                seen = occupancy(gpu, others, allocated_mb(gpu))
                pool.update_occupancy(
                    seen and seen._replace(has_others=seen.has_others and not self._claims_only)
                )
                if gpu.total_mb is not None and gpu.free_mb is not None:
                    self.admission.measure(gpu.device, gpu.total_mb, gpu.free_mb)

    def try_to_claim(self, name: str, memory_mb: float, for_s: float) -> tuple[Reading, Claim] | None:
        """Claim `memory_mb` for `for_s` seconds on the GPU with the most free memory.

        Return the GPU and the claim, or `None` if no GPU has enough. Memory that this process already holds
        on a GPU counts toward `memory_mb`.
        """
        this_process = Process.from_pid(os.getpid())

        def held_mb(gpu: Reading) -> float:
            return min(memory_mb, max(this_process.used_mb(gpu), cuda.reserved_mb(cuda.index_of(gpu.device))))

        with self.locked():
            self.refresh(self.claims.read_others(), held_mb)
            request = Request("", "normal", memory_mb, tuple(self.readings), 0, must_fit=True)
            self.admission.arrive(request)
            self.admission.leave(request)
            if request.granted is None:
                return None
            gpu = self.readings[request.granted]
            claim = Claim(name, gpu.uuid or "", memory_mb, time.time() + for_s, this_process, this_process)
            self.claims.add(claim)
            return gpu, claim

    def describe_free_memory(self) -> str:
        """Return text that says how much memory each GPU has available, for messages."""
        return ", ".join(f"{device} {_describe_room(pool)}" for device, pool in self.admission.pools.items())


def _describe_room(pool: Pool) -> str:
    if pool.occupancy is None:
        return "cannot be read"
    return f"has room for {max(0, pool.placement_room_mb):,.0f} MB"


def _usable_mb(gpu: Reading) -> float:
    """Return the most memory that could ever be free on the GPU."""
    is_idle = not gpu.processes and (gpu.used_mb or 0) <= _DRIVER_OVERHEAD_MB
    return (gpu.free_mb if is_idle else gpu.total_mb) or 0


def _find_gpu(name: str, visible: list[Reading]) -> Reading:
    """Return the GPU that an index, a device string or a UUID prefix names."""
    by_index = [gpu for gpu in visible if gpu.device in (name, f"cuda:{name}")]
    matches = by_index or [gpu for gpu in visible if len(name) > 4 and (gpu.uuid or "").startswith(name)]
    if len(matches) != 1:
        known = ", ".join(f"{cuda.index_of(gpu.device)} ({gpu.name}, {gpu.uuid})" for gpu in visible)
        raise GPUDashError(f"{name!r} does not name one GPU. The visible ones are {known}.")
    return matches[0]


def environment_for(uuid: str, settings: Settings) -> dict[str, str]:
    """Return the environment for a subprocess that must see only this GPU, or no GPU if `uuid` is empty.

    The subprocess sees the GPU as device 0, so a `device_id` setting is overridden with 0.
    """
    return (
        os.environ
        | {"CUDA_VISIBLE_DEVICES": uuid}
        | ({"GPU_DASH_DEVICE_ID": "0"} if settings.device_id else {})
    )
