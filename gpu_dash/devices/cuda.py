"""Reads and frees the VRAM that torch holds in this process, and tries whether a GPU can be used."""

from __future__ import annotations

import sys
from typing import Any

from . import allocator
from .allocator import initialised_torch as initialised_torch
from .base import MB
from .cuda_meter import read_usage


def free_cache() -> None:
    if (torch := initialised_torch()) is not None:
        torch.cuda.empty_cache()


def index_of(device: str) -> int:
    """Return the index in a device string: 1 for "cuda:1"."""
    return int(device.partition(":")[2])


def try_allocation(device: str) -> str | None:
    """Try a tiny allocation on the device. Return the error text if it fails, else `None`.

    If the app has not imported torch, nothing is tried.
    """
    torch: Any = sys.modules.get("torch")
    if hasattr(torch, "empty") and allocator.torch_cuda() is not None:
        try:
            torch.empty(1, device=device)
        except Exception as error:  # The GPU is too full for a CUDA context, in exclusive mode, or broken.
            return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
    return None


def allocated_mb(index: int) -> float:
    return read_usage(index).allocated / MB


def cached_mb(index: int) -> float:
    """Return the VRAM that torch has reserved in this process but is not using."""
    usage = read_usage(index)
    return (usage.reserved - usage.allocated) / MB


def reserved_mb(index: int) -> float:
    """Return the VRAM that torch has reserved in this process, whether in use or cached."""
    return read_usage(index).reserved / MB
