"""Checks the NVIDIA driver, the GPUs, and whether torch can use them."""

from __future__ import annotations

import importlib.util
import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from ...devices import inventory, nvml
from ...devices.base import Reading
from . import Finding

# This runs in a subprocess, because a broken CUDA installation can crash or hang the process that uses it.
_TORCH_SCRIPT = """
import json, torch
seen = {"version": str(torch.__version__), "cuda": torch.version.cuda, "gpus": 0, "errors": {}}
if torch.version.cuda and torch.cuda.is_available():
    seen["gpus"] = torch.cuda.device_count()
    for index in range(seen["gpus"]):
        try:
            (torch.ones(1, device=f"cuda:{index}") + 1).item()
        except Exception as error:
            seen["errors"][f"cuda:{index}"] = str(error).partition("\\n")[0]
print("\\n" + json.dumps(seen))
"""
_TORCH_TIMEOUT_S = 180
_MIN_FREE_FRACTION = 0.05
_INSTALL_TORCH_HINT = (
    "Install a build for your GPU and driver, from https://pytorch.org/get-started/locally/."
)


def ask_torch() -> dict[str, Any] | None:
    """Return torch's version, CUDA version, GPU count and errors, or `None` if torch is not installed.

    torch is imported in a subprocess. If that subprocess fails, the result has only the key "failure".
    """
    if importlib.util.find_spec("torch") is None:
        return None
    try:
        command = [sys.executable, "-c", _TORCH_SCRIPT]
        result = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_TORCH_TIMEOUT_S
        )
        if result.returncode == 0:
            return dict(json.loads(result.stdout.splitlines()[-1]))
        return {"failure": (result.stderr.strip().splitlines() or [f"exit status {result.returncode}"])[-1]}
    except (OSError, subprocess.SubprocessError, ValueError, IndexError) as error:
        return {"failure": type(error).__name__}


def check_gpus(driver: nvml.Driver, gpus: Sequence[Reading]) -> Iterator[Finding]:
    if not gpus:
        if "mismatch" in (driver.problem or "").lower():
            yield Finding(
                "problem",
                inventory.explain_no_gpu(),
                "The driver was updated while the machine was running: reboot.",
            )
        elif driver.gpu_count:
            fix = (
                "If that is a mistake, unset it. CUDA stops reading it at the first entry that names no GPU."
            )
            yield Finding("warning", inventory.explain_no_gpu(), fix)
        else:
            fix = "Calls run on the CPU. A GPU needs its driver, and a container needs `--gpus all`."
            yield Finding("note", inventory.explain_no_gpu(), fix)
    for gpu in gpus:
        name = f"{gpu.device} ({gpu.name})"
        if gpu.total_mb is None or gpu.free_mb is None:
            fix = "Choose it with device_id or device=…. With MIG, name a slice in CUDA_VISIBLE_DEVICES."
            yield Finding(
                "warning", f"The memory of {name} cannot be read, so it is never picked automatically.", fix
            )
        elif gpu.free_mb < _MIN_FREE_FRACTION * gpu.total_mb:
            yield Finding(
                "warning",
                f"{name} has only {gpu.free_mb:,.0f} MB free.",
                "nvidia-smi shows which processes use the rest.",
            )


def check_torch(
    torch: dict[str, Any] | None, driver: nvml.Driver, gpus: Sequence[Reading]
) -> Iterator[Finding]:
    """Yield the problems that keep torch from using the GPUs. `torch` is the result of `ask_torch`."""
    if torch is None:
        if gpus:
            yield Finding(
                "warning",
                "torch is not installed, so VRAM is neither measured nor capped.",
                _INSTALL_TORCH_HINT,
            )
    elif "failure" in torch:
        yield Finding("problem", f"torch could not be asked: {torch['failure']}", "Reinstall torch.")
    elif gpus and torch["cuda"] is None:
        yield Finding(
            "problem",
            f"torch {torch['version']} is a CPU build, so calls will not use the GPU.",
            _INSTALL_TORCH_HINT,
        )
    elif torch["gpus"] < len(gpus):
        text = f"torch sees {torch['gpus']} of the {len(gpus)} GPUs."
        if driver.cuda is not None and int(torch["cuda"].split(".")[0]) > driver.cuda[0]:
            newest = f"{driver.cuda[0]}.{driver.cuda[1]}"
            text += f" It needs CUDA {torch['cuda']}, and the driver runs {newest} at most."
            yield Finding("problem", text, f"Update the driver. Or: {_INSTALL_TORCH_HINT}")
        else:
            yield Finding("problem", text, '`python -c "import torch; torch.cuda.init()"` says why.')
    elif torch["gpus"] > len(gpus):
        text = f"torch sees {torch['gpus']} GPUs and NVML {len(gpus)}, so some cannot be picked."
        yield Finding("warning", text, "In a container, add `utility` to NVIDIA_DRIVER_CAPABILITIES.")
    for device, error in (torch or {}).get("errors", {}).items():
        fix = (
            _INSTALL_TORCH_HINT
            if "kernel image" in error
            else "nvidia-smi shows whether it is full or locked by another process."
        )
        yield Finding("problem", f"torch cannot compute on {device}: {error}", fix)
