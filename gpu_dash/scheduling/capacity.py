"""How many calls of a size fit at once on a card, by admission's own rule."""

from __future__ import annotations

from typing import NamedTuple

from ..core.records import JOB_PREFIX
from ..devices.base import Reading
from ..history import Store
from . import claims
from .admission import Occupancy, Pool

MOST_AT_ONCE = 32
"""More than this would take most of Gradio's 40 threads."""
_CALLS_READ = 1000


class Need(NamedTuple):
    function: str | None
    memory_mb: float
    """The highest peak, or what was given."""
    loaded_mb: float = 0
    """The app's weights."""
    reserved_mb: float | None = None
    """Its `memory_mb`, which is what admission counts."""
    calls: int | None = None


def measured(store: Store) -> list[Need]:
    """From calls that ran to their end on a GPU. The peak of one that overlapped another is too low."""
    needs = []
    for name in sorted(store.function_names()):
        ran = [call for call in store.latest_calls(_CALLS_READ, name) if call.device not in (None, "cpu")]
        alone = [c for c in ran if c.outcome == "ok" and c.peak_memory_mb is not None and not c.memory_shared]
        if alone and not name.startswith(JOB_PREFIX):
            peak_mb = max(call.peak_memory_mb or 0 for call in alone)
            needs.append(Need(name, peak_mb, alone[0].loaded_mb or 0, ran[0].memory_limit_mb, len(alone)))
    return needs


def fitting(
    card: Reading, memory_mb: float, loaded_mb: float = 0, budget_mb: float | None = None
) -> int | None:
    """`None` if the card cannot be read. If the app is running, its weights are part of what is in use."""
    if (now := claims.occupancy(card, [])) is None or card.total_mb is None:
        return None
    occupancy = Occupancy(max(now.taken_mb, loaded_mb), has_others=now.has_others and not loaded_mb)
    pool = Pool(0, card.total_mb, occupancy=occupancy, budget_mb=(budget_mb or card.total_mb) - loaded_mb)
    return pool.count(memory_mb, MOST_AT_ONCE)
