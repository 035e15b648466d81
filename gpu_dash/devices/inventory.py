"""The dedicated GPUs that this process can use, found without initialising CUDA."""

from __future__ import annotations

import functools
from typing import Any

from . import cuda, nvml
from .base import MB, Reading


def read_gpus() -> list[Reading]:
    cards = nvml.visible_cards()
    if (torch := cuda.initialised_torch()) is not None:
        cards = [_matching(torch, index, cards) for index in range(torch.cuda.device_count())]
    elif cards and _torch_is_cpu_only():
        return []
    return [_reading(index, card) for index, card in enumerate(cards)]


def _matching(torch: Any, index: int, cards: list[nvml.Card]) -> nvml.Card:
    """CUDA puts the fastest card first and NVML goes by bus, so only the UUID links the two."""
    properties = torch.cuda.get_device_properties(index)
    uuid = str(getattr(properties, "uuid", ""))
    for card in cards:
        if len(cards) == 1 or (uuid and (card.uuid or "").endswith(uuid)):
            return card
    return nvml.Card(None, properties.name, properties.total_memory / MB, None, None)


def _reading(index: int, card: nvml.Card) -> Reading:
    free_mb = None if card.free_mb is None else card.free_mb + cuda.cached_mb(index)
    memory = card.total_mb, card.used_mb, free_mb, cuda.held_mb(index)
    return Reading(f"cuda:{index}", card.name, *memory, card.busy_percent, card.celsius, card.watts)


@functools.cache
def _torch_is_cpu_only() -> bool:
    """With no torch at all, the app drives the GPU by other means."""
    try:
        import torch
    except ImportError:
        return False
    return torch.version.cuda is None
