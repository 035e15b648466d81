"""Every call to NVML. It reads cards without starting CUDA, and any of its fields may be refused."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .base import MB


@dataclass(frozen=True)
class Card:
    uuid: str | None
    name: str
    total_mb: float | None
    used_mb: float | None
    free_mb: float | None
    busy_percent: float | None = None
    celsius: float | None = None
    watts: float | None = None


@functools.cache
def _library() -> Any:
    try:
        import pynvml

        pynvml.nvmlInit()
    except Exception:  # No binding, no driver, or one that does not match its library.
        return None
    return pynvml


def _ask(query: Callable[..., Any], *args: object) -> Any:
    try:
        answer = query(*args)
    except (_library().NVMLError, UnicodeError):
        return None
    return answer.decode(errors="replace") if isinstance(answer, bytes) else answer


def visible_cards() -> list[Card]:
    """The cards that CUDA would show this process. NVML itself ignores `CUDA_VISIBLE_DEVICES`."""
    nvml = _library()
    if nvml is None:
        return []
    count = _ask(nvml.nvmlDeviceGetCount) or 0
    cards = [_card(_ask(nvml.nvmlDeviceGetHandleByIndex, index)) for index in range(count)]
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES")
    if wanted is None:
        return cards
    chosen: list[Card] = []
    for entry in wanted.split(","):
        card = _find(entry.strip(), cards)
        if card is None:
            break  # As in CUDA, an invalid entry ends the list,
        if any(card is other for other in chosen):
            return []  # and a repeated one empties it.
        chosen.append(card)
    return chosen


def _find(entry: str, cards: list[Card]) -> Card | None:
    if entry.isdecimal():
        return cards[int(entry)] if int(entry) < len(cards) else None
    if entry.startswith("MIG-"):
        handle = _ask(_library().nvmlDeviceGetHandleByUUID, entry.encode())
        return None if handle is None else _card(handle)
    matches = [card for card in cards if entry.startswith("GPU-") and (card.uuid or "").startswith(entry)]
    return matches[0] if len(matches) == 1 else None


def _card(handle: Any) -> Card:
    if handle is None:
        return Card(None, "GPU", None, None, None)
    nvml = _library()
    uuid, name = _ask(nvml.nvmlDeviceGetUUID, handle), _ask(nvml.nvmlDeviceGetName, handle) or "GPU"
    memory = _ask(nvml.nvmlDeviceGetMemoryInfo, handle)
    rates, milliwatts = (
        _ask(nvml.nvmlDeviceGetUtilizationRates, handle),
        _ask(nvml.nvmlDeviceGetPowerUsage, handle),
    )
    celsius = _ask(nvml.nvmlDeviceGetTemperature, handle, nvml.NVML_TEMPERATURE_GPU)
    sensors = None if rates is None else rates.gpu, celsius, None if milliwatts is None else milliwatts / 1000
    if memory is None:
        return Card(uuid, name, None, None, None, *sensors)
    return Card(uuid, name, memory.total / MB, memory.used / MB, memory.free / MB, *sensors)
