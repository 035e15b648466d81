"""Lists the dedicated (not ZeroGPU) GPUs that this process can use, without initialising CUDA."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from . import cuda, nvml
from .base import MB, Reading


def read_gpus() -> list[Reading]:
    """Return a reading of each GPU that this process's own calls can use.

    For the GPUs that a subprocess would see, use `nvml.visible_gpus`.
    """
    gpus = nvml.visible_gpus()
    if (torch := cuda.initialised_torch()) is not None:
        gpus = [_reading_for_torch_gpu(torch, index, gpus) for index in range(torch.cuda.device_count())]
    elif gpus and _torch_is_cpu_only():
        return []
    return [_with_own_memory(index, gpu) for index, gpu in enumerate(gpus)]


def explain_no_gpu() -> str:
    """Return a message that explains why no GPU is visible."""
    driver = nvml.driver()
    if driver.problem is not None:
        return f"There is no GPU here: NVIDIA's driver cannot be reached ({driver.problem})."
    if driver.gpu_count:
        return (
            f"There is no GPU here: CUDA_VISIBLE_DEVICES hides all {driver.gpu_count} of this machine's GPUs."
        )
    return "There is no GPU here: NVIDIA's driver finds none."


def _reading_for_torch_gpu(torch: Any, index: int, gpus: list[Reading]) -> Reading:
    """Return the NVML reading for torch's GPU `index`, or only its name and size if none matches.

    Once CUDA is initialised, torch's GPU indices are used. They can differ from NVML's indices, so the GPUs
    are matched by UUID.
    """
    properties, device = torch.cuda.get_device_properties(index), f"cuda:{index}"
    uuid, total_mb = str(getattr(properties, "uuid", "")), properties.total_memory / MB
    for gpu in gpus:
        # CUDA gives a MIG slice the UUID of its whole GPU, so compare the memory sizes too, or a slice would
        # get the whole GPU's reading.
        is_whole_gpu = total_mb > 0.75 * (gpu.total_mb or 0)
        if is_whole_gpu and (len(gpus) == 1 or (uuid and (gpu.uuid or "").endswith(uuid))):
            return dataclasses.replace(gpu, device=device, total_mb=gpu.total_mb or total_mb)
    return Reading(device, properties.name, total_mb)


def _with_own_memory(index: int, reading: Reading) -> Reading:
    """Add this process's own VRAM to a reading, and count its allocator's cache as free."""
    free_mb = None if reading.free_mb is None else reading.free_mb + cuda.cached_mb(index)
    return dataclasses.replace(reading, free_mb=free_mb, own_mb=cuda.reserved_mb(index))


@functools.cache
def _torch_is_cpu_only() -> bool:
    """Return whether torch is a CPU build.

    If torch is not installed, return False, because the app may use the GPU through another library.
    """
    try:
        import torch
    except ImportError:
        return False
    return torch.version.cuda is None
