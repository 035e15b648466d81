"""The functions that the self-test runs inside its calls. They use torch only if the app has imported it."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import Any

from ...core import environment
from ...core.context import GPUContext
from ...devices.base import MB

LIMIT_MB = 128
OVER_LIMIT_MB = 512
GIVE_UP_S = 5.0
"""A probe that nothing has stopped returns after this long."""

Probe = Callable[[GPUContext], Any]


def run(probe: Probe, gpu_context: GPUContext) -> Any:
    """Run a probe. All probes go through this function, so that they share one worker and cold start."""
    return probe(gpu_context)


def multiply(context: GPUContext) -> tuple[str, bool | None]:
    """Return a description of the device, and whether it multiplies two matrices correctly."""
    torch = sys.modules.get("torch")
    where = "the CPU"
    if context.is_gpu:
        where = "the emulator's fake GPU" if environment.has_fake_gpu() else context.device
    if torch is None:
        return where, None
    if has_vram(context.device):
        gpu = torch.cuda.get_device_properties(context.device)
        where = f"{gpu.name} ({gpu.total_memory / MB:,.0f} MB, CUDA {torch.version.cuda})"
    # Sums of these small integers are exact in every precision.
    matrix = (torch.arange(64 * 64, device="cpu").reshape(64, 64) % 3).float()
    moved = matrix.to(context.device)
    return where, bool((moved @ moved).float().cpu().equal((matrix.long() @ matrix.long()).float()))


def has_vram(device: str) -> bool:
    """Return whether a call's memory limit on this device applies to VRAM, and not to RAM."""
    return device != "cpu" and not environment.has_fake_gpu()


def exceed_vram(context: GPUContext) -> str:
    """Allocate within the limit and then past it. Return "refused", "sampled", "allowed" or "no room".

    The error is caught, because ZeroGPU would replace a worker that raised, at the cost of a cold start.
    """
    torch = sys.modules["torch"]
    if torch.cuda.mem_get_info(context.device)[0] < 2 * OVER_LIMIT_MB * MB:
        return "no room"
    blocks = [torch.empty(LIMIT_MB // 2 * MB, dtype=torch.uint8, device=context.device)]
    try:
        blocks.append(torch.empty(OVER_LIMIT_MB * MB, dtype=torch.uint8, device=context.device))
        wait_in_python(context)
    except torch.cuda.OutOfMemoryError:
        return "refused" if len(blocks) == 1 else "sampled"
    finally:
        blocks.clear()
        torch.cuda.empty_cache()
    return "allowed"


def exceed_ram(context: GPUContext) -> str:
    """Fill RAM past the limit in small steps, so that the call is stopped before it has taken it all."""
    blocks = []
    for _ in range(OVER_LIMIT_MB // 16):
        blocks.append(b"x" * (16 * MB))
        time.sleep(0.01)
    wait_in_python(context)
    return "allowed"


def wait_in_python(context: GPUContext) -> None:
    until = time.monotonic() + GIVE_UP_S
    while time.monotonic() < until:
        time.sleep(0.005)


def wait_in_c(context: GPUContext) -> None:
    """Wait as a long kernel does. No interrupt reaches this, so the worker has to be killed."""
    time.sleep(GIVE_UP_S)
