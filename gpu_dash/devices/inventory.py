"""The dedicated GPUs that this process can use, found without initialising CUDA."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from . import cuda, nvml
from .base import MB, Reading


def read_gpus() -> list[Reading]:
    """Those that this process's own calls can use. A program that it starts has `nvml.visible_cards`."""
    cards = nvml.visible_cards()
    if (torch := cuda.initialised_torch()) is not None:
        cards = [_matching(torch, index, cards) for index in range(torch.cuda.device_count())]
    elif cards and _torch_is_cpu_only():
        return []
    return [_with_own(index, card) for index, card in enumerate(cards)]


def why_none() -> str:
    """For when there is no visible card."""
    driver = nvml.driver()
    if driver.problem is not None:
        return f"There is no GPU here: NVIDIA's driver cannot be reached ({driver.problem})."
    if driver.cards:
        return f"There is no GPU here: CUDA_VISIBLE_DEVICES hides all {driver.cards} of this machine's."
    return "There is no GPU here: NVIDIA's driver finds no card."


def _matching(torch: Any, index: int, cards: list[Reading]) -> Reading:
    """Once CUDA runs, its word on the order is final. Only the UUID links it to NVML."""
    properties, device = torch.cuda.get_device_properties(index), f"cuda:{index}"
    uuid, total_mb = str(getattr(properties, "uuid", "")), properties.total_memory / MB
    for card in cards:
        # CUDA gives a MIG slice its card's UUID, so one that is far smaller is not that card.
        is_whole = total_mb > 0.75 * (card.total_mb or 0)
        if is_whole and (len(cards) == 1 or (uuid and (card.uuid or "").endswith(uuid))):
            return dataclasses.replace(card, device=device, total_mb=card.total_mb or total_mb)
    return Reading(device, properties.name, total_mb)


def _with_own(index: int, reading: Reading) -> Reading:
    free_mb = None if reading.free_mb is None else reading.free_mb + cuda.cached_mb(index)
    return dataclasses.replace(reading, free_mb=free_mb, own_mb=cuda.held_mb(index))


@functools.cache
def _torch_is_cpu_only() -> bool:
    """With no torch at all, the app drives the GPU by other means."""
    try:
        import torch
    except ImportError:
        return False
    return torch.version.cuda is None
