"""Estimates how many calls fit on a GPU at once, by the same rule that admits real calls."""

from __future__ import annotations

from typing import NamedTuple

from ..core.records import JOB_PREFIX
from ..devices.base import Reading
from ..history import Store
from . import claims
from .admission import Occupancy, Pool

MAX_AT_ONCE = 32
"""The highest number of concurrent calls that is reported. More would take most of Gradio's 40 threads."""
_MAX_CALLS_READ = 1000


class Need(NamedTuple):
    """The VRAM that one function needs."""

    function: str | None
    memory_mb: float
    """The highest measured peak, or the size that the user gave."""
    loaded_mb: float = 0
    """The VRAM that the app's weights take."""
    reserved_mb: float | None = None
    """The function's memory limit. The queue reserves this much for each call, even if it uses less."""
    calls: int | None = None
    """How many calls were measured."""


def measured_needs(store: Store) -> list[Need]:
    """Return each function's VRAM need, from its calls that completed on a GPU.

    Calls that overlapped another call are left out, because their measured peaks are too low.
    """
    needs = []
    for name in sorted(store.function_names()):
        ran = [
            call
            for call in store.latest_handled_calls(_MAX_CALLS_READ, name)
            if call.device not in (None, "cpu")
        ]
        alone = [c for c in ran if c.outcome == "ok" and c.peak_memory_mb is not None and not c.memory_shared]
        if alone and not name.startswith(JOB_PREFIX):
            peak_mb = max(call.peak_memory_mb or 0 for call in alone)
            needs.append(Need(name, peak_mb, alone[0].loaded_mb or 0, ran[0].memory_limit_mb, len(alone)))
    return needs


def count_fitting(
    gpu: Reading, memory_mb: float, loaded_mb: float = 0, budget_mb: float | None = None
) -> int | None:
    """Return how many calls of `memory_mb` fit on the GPU at once, or `None` if its memory cannot be read.

    The memory in use now is assumed to include the weights, `loaded_mb`, as it does while the app is running.
    """
    if (now := claims.occupancy(gpu, [])) is None or gpu.total_mb is None:
        return None
    occupancy = Occupancy(max(now.taken_mb, loaded_mb), has_others=now.has_others and not loaded_mb)
    pool = Pool(0, gpu.total_mb, occupancy=occupancy, budget_mb=(budget_mb or gpu.total_mb) - loaded_mb)
    return pool.count(memory_mb, MAX_AT_ONCE)
