"""Every call to NVML. It reads cards without starting CUDA, and any of its fields may be refused."""

from __future__ import annotations

import functools
import os
import subprocess
import sys
from typing import Any, NamedTuple

from .base import MB, Reading


class _Found(NamedTuple):
    handle: Any
    uuid: str | None
    name: str


class Driver(NamedTuple):
    version: str | None = None
    cuda: tuple[int, int] | None = None
    """The newest CUDA that it can run."""
    cards: int = 0
    """Visible or not."""
    problem: str | None = None


@functools.cache
def _load() -> tuple[Any, str | None]:
    try:
        import pynvml

        pynvml.nvmlInit()
    except Exception as error:  # No binding, no driver, or one that does not match its library.
        return None, str(error)
    return pynvml, None


def _ask(query: str, *args: object) -> Any:
    """Return the binding's answer, or `None` if it gives none."""
    nvml = _load()[0]
    try:
        answer = getattr(nvml, query)(*args)
    except Exception:  # Not only NVMLError: a missing function can raise NVMLLibraryMismatchError.
        return None
    return answer.decode(errors="replace") if isinstance(answer, bytes) else answer


def driver() -> Driver:
    nvml, problem = _load()
    if nvml is None:
        return Driver(problem=problem)
    cuda = _ask("nvmlSystemGetCudaDriverVersion")
    newest = None if cuda is None else (cuda // 1000, cuda % 1000 // 10)
    return Driver(_ask("nvmlSystemGetDriverVersion"), newest, _ask("nvmlDeviceGetCount") or 0)


def visible_cards() -> list[Reading]:
    """The cards that CUDA would show this process, in its order. One that vanishes keeps its place."""
    visible = _visible(os.environ.get("CUDA_VISIBLE_DEVICES"))
    return [_read(f"cuda:{index}", found) for index, found in enumerate(visible)]


@functools.cache
def _visible(wanted: str | None) -> list[_Found]:
    """NVML itself ignores `CUDA_VISIBLE_DEVICES`."""
    if _load()[0] is None or wanted == "":
        return []
    count = _ask("nvmlDeviceGetCount") or 0
    cards = [_identify(_ask("nvmlDeviceGetHandleByIndex", index)) for index in range(count)]
    is_by_index = wanted is None or any(entry.strip().isdecimal() for entry in wanted.split(","))
    if is_by_index and len({card.name for card in cards}) > 1:
        uuids = cuda_device_order()
        cards.sort(key=lambda card: uuids.index(card.uuid) if card.uuid in uuids else len(uuids))
    if wanted is None:
        return cards
    chosen: list[_Found] = []
    for entry in wanted.split(","):
        card = _find(entry.strip(), cards)
        if card is None:
            break  # As in CUDA, an invalid entry ends the list,
        if any(card is other for other in chosen):
            return []  # and a repeated one empties it.
        chosen.append(card)
    return chosen


def _find(entry: str, cards: list[_Found]) -> _Found | None:
    if entry.isascii() and entry.isdecimal():
        return cards[int(entry)] if int(entry) < len(cards) else None
    if entry.startswith("MIG-"):
        handle = _ask("nvmlDeviceGetHandleByUUID", entry.encode(errors="replace"))
        return None if handle is None else _identify(handle)
    matches = [card for card in cards if entry.startswith("GPU-") and (card.uuid or "").startswith(entry)]
    return matches[0] if len(matches) == 1 else None


def _identify(handle: Any) -> _Found:
    if handle is None:
        return _Found(None, None, "GPU")
    return _Found(handle, _ask("nvmlDeviceGetUUID", handle), _ask("nvmlDeviceGetName", handle) or "GPU")


def _read(device: str, found: _Found) -> Reading:
    if found.handle is None:
        return Reading(device, found.name)

    def ask(query: str, *args: object) -> Any:
        return _ask(f"nvmlDeviceGet{query}", found.handle, *args)

    memory, rates, milliwatts = ask("MemoryInfo"), ask("UtilizationRates"), ask("PowerUsage")
    is_known = memory is not None and memory.total > 0
    return Reading(
        device,
        found.name,
        uuid=found.uuid,
        total_mb=memory.total / MB if is_known else None,
        used_mb=memory.used / MB if is_known else None,
        free_mb=memory.free / MB if is_known else None,
        busy_percent=None if rates is None else rates.gpu,
        celsius=ask("Temperature", _load()[0].NVML_TEMPERATURE_GPU),
        watts=None if milliwatts is None else milliwatts / 1000,
        capability=ask("CudaComputeCapability"),
        processes=tuple((p.pid, (p.usedGpuMemory or 0) / MB) for p in ask("ComputeRunningProcesses") or ()),
    )


_SCRIPT = """
import ctypes, sys, uuid
cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
count, device, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
if not (cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))):
    for index in range(count.value):
        if not (cuda.cuDeviceGet(ctypes.byref(device), index) or cuda.cuDeviceGetUuid(name, device)):
            print(f"GPU-{uuid.UUID(bytes=name.raw)}")
"""
_WAIT_S = 20


def cuda_device_order() -> list[str]:
    """The UUIDs of all cards, visible or not. Empty if the order is NVML's, or cannot be learnt."""
    if os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        return []
    unmasked = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    try:
        command = [sys.executable, "-I", "-S", "-c", _SCRIPT]
        asked = subprocess.run(
            command, env=unmasked, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_WAIT_S
        )
    except (OSError, subprocess.SubprocessError):
        return []
    return asked.stdout.split()
