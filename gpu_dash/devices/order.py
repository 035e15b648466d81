"""CUDA's own order of the cards. It puts the fastest first, while NVML goes by bus.

Only CUDA's driver knows that order, and asking it would poison a later fork. So another process asks.
"""

from __future__ import annotations

import os
import subprocess
import sys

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


def of_cuda() -> list[str]:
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
