"""Reads the GPUs through NVML, without initialising CUDA. Every NVML call is in this module.

Any NVML query may fail. The field that it would fill is then `None`.

GPUs are numbered as CUDA numbers them. CUDA puts the fastest GPU first, while NVML sorts by PCI bus. Only the
CUDA driver knows CUDA's order, and initialising it here would break CUDA in workers that are forked later. So
a subprocess asks the driver.
"""

from __future__ import annotations

import functools
import os
import subprocess
import sys
from typing import Any, NamedTuple

from .base import MB, Reading

_DEVICE_ORDER_SCRIPT = """
import ctypes, sys, uuid
cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
count, device, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
if not (cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))):
    for index in range(count.value):
        if not (cuda.cuDeviceGet(ctypes.byref(device), index) or cuda.cuDeviceGetUuid(name, device)):
            print(f"GPU-{uuid.UUID(bytes=name.raw)}")
"""
_DEVICE_ORDER_TIMEOUT_S = 20


class _GPU(NamedTuple):
    """One GPU or MIG slice (a partition of a GPU), as NVML identifies it."""

    handle: Any
    uuid: str | None
    name: str


class Driver(NamedTuple):
    version: str | None = None
    cuda: tuple[int, int] | None = None
    """The newest CUDA version that the driver supports."""
    gpu_count: int = 0
    """How many GPUs the machine has, including those that CUDA_VISIBLE_DEVICES hides."""
    problem: str | None = None
    """Why NVML could not be loaded, or `None` if it was loaded."""


@functools.cache
def _load() -> tuple[Any, str | None]:
    """Return the initialised pynvml module and `None`, or `None` and the error text."""
    try:
        import pynvml

        pynvml.nvmlInit()
    except Exception as error:
        # pynvml or the driver is missing, or the driver and its library have different versions.
        return None, str(error)
    return pynvml, None


def _query(function_name: str, *args: object) -> Any:
    """Call the named pynvml function and return its result, or `None` if it fails."""
    nvml = _load()[0]
    try:
        answer = getattr(nvml, function_name)(*args)
    except Exception:  # Not only NVMLError: a missing function can raise NVMLLibraryMismatchError.
        return None
    return answer.decode(errors="replace") if isinstance(answer, bytes) else answer


def driver() -> Driver:
    nvml, problem = _load()
    if nvml is None:
        return Driver(problem=problem)
    cuda = _query("nvmlSystemGetCudaDriverVersion")
    newest = None if cuda is None else (cuda // 1000, cuda % 1000 // 10)
    return Driver(_query("nvmlSystemGetDriverVersion"), newest, _query("nvmlDeviceGetCount") or 0)


def visible_gpus() -> list[Reading]:
    """Return a reading of each GPU that CUDA would show this process, in CUDA's order.

    A GPU that stops responding stays in the list, so the other GPUs keep their indices.
    """
    visible = _visible(os.environ.get("CUDA_VISIBLE_DEVICES"))
    return [_read(f"cuda:{index}", gpu) for index, gpu in enumerate(visible)]


@functools.cache
def _visible(selection: str | None) -> list[_GPU]:
    """Return the GPUs that this value of `CUDA_VISIBLE_DEVICES` selects. NVML itself ignores the variable."""
    if _load()[0] is None or selection == "":
        return []
    count = _query("nvmlDeviceGetCount") or 0
    gpus = [_identify(_query("nvmlDeviceGetHandleByIndex", index)) for index in range(count)]
    is_by_index = selection is None or any(entry.strip().isdecimal() for entry in selection.split(","))
    if is_by_index and len({gpu.name for gpu in gpus}) > 1:
        uuids = cuda_device_order()
        gpus.sort(key=lambda gpu: uuids.index(gpu.uuid) if gpu.uuid in uuids else len(uuids))
    if selection is None:
        return gpus
    chosen: list[_GPU] = []
    for entry in selection.split(","):
        gpu = _find_gpu(entry.strip(), gpus)
        if gpu is None:
            break  # As in CUDA, an invalid entry ends the list.
        if any(gpu is other for other in chosen):
            return []  # As in CUDA, a repeated entry hides all GPUs.
        chosen.append(gpu)
    return chosen


def _find_gpu(entry: str, gpus: list[_GPU]) -> _GPU | None:
    """Return the GPU that a `CUDA_VISIBLE_DEVICES` entry names: an index, a UUID prefix or a MIG UUID."""
    if entry.isascii() and entry.isdecimal():
        return gpus[int(entry)] if int(entry) < len(gpus) else None
    if entry.startswith("MIG-"):
        handle = _query("nvmlDeviceGetHandleByUUID", entry.encode(errors="replace"))
        return None if handle is None else _identify(handle)
    matches = [gpu for gpu in gpus if entry.startswith("GPU-") and (gpu.uuid or "").startswith(entry)]
    return matches[0] if len(matches) == 1 else None


def _identify(handle: Any) -> _GPU:
    if handle is None:
        return _GPU(None, None, "GPU")
    return _GPU(handle, _query("nvmlDeviceGetUUID", handle), _query("nvmlDeviceGetName", handle) or "GPU")


def _read(device: str, gpu: _GPU) -> Reading:
    if gpu.handle is None:
        return Reading(device, gpu.name)

    def ask(query: str, *args: object) -> Any:
        return _query(f"nvmlDeviceGet{query}", gpu.handle, *args)

    memory, rates, milliwatts = ask("MemoryInfo"), ask("UtilizationRates"), ask("PowerUsage")
    is_known = memory is not None and memory.total > 0
    return Reading(
        device,
        gpu.name,
        uuid=gpu.uuid,
        total_mb=memory.total / MB if is_known else None,
        used_mb=memory.used / MB if is_known else None,
        free_mb=memory.free / MB if is_known else None,
        busy_percent=None if rates is None else rates.gpu,
        celsius=ask("Temperature", _load()[0].NVML_TEMPERATURE_GPU),
        watts=None if milliwatts is None else milliwatts / 1000,
        capability=ask("CudaComputeCapability"),
        processes=tuple((p.pid, (p.usedGpuMemory or 0) / MB) for p in ask("ComputeRunningProcesses") or ()),
    )


def cuda_device_order() -> list[str]:
    """Return the UUIDs of all GPUs, visible or not, in CUDA's order.

    The list is empty if CUDA uses NVML's order, or if the driver cannot be asked.
    """
    if os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        return []
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    try:
        command = [sys.executable, "-I", "-S", "-c", _DEVICE_ORDER_SCRIPT]
        result = subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_DEVICE_ORDER_TIMEOUT_S,
        )
    except (OSError, subprocess.SubprocessError):
        return []
    return result.stdout.split()
