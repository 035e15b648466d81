"""The driver, the cards, and whether torch can use them."""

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

# In a process of its own, since a broken CUDA can crash or hang the one that asks.
_ASK_TORCH = """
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
_TORCH_WAIT_S = 180
_NEARLY_FULL = 0.05
_GET_TORCH = "Install a build for your card and driver, from https://pytorch.org/get-started/locally/."


def ask_torch() -> dict[str, Any] | None:
    """`None` if it is not installed."""
    if importlib.util.find_spec("torch") is None:
        return None
    try:
        command = [sys.executable, "-c", _ASK_TORCH]
        asked = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_TORCH_WAIT_S
        )
        if asked.returncode == 0:
            return dict(json.loads(asked.stdout.splitlines()[-1]))
        return {"failure": (asked.stderr.strip().splitlines() or [f"exit status {asked.returncode}"])[-1]}
    except (OSError, subprocess.SubprocessError, ValueError, IndexError) as error:
        return {"failure": type(error).__name__}


def check_gpus(driver: nvml.Driver, cards: Sequence[Reading]) -> Iterator[Finding]:
    if not cards:
        if "mismatch" in (driver.problem or "").lower():
            yield Finding(
                "problem", inventory.why_none(), "The driver was updated under a running kernel: reboot."
            )
        elif driver.cards:
            cure = "If that is not meant, unset it. An entry that names no card ends its list."
            yield Finding("warning", inventory.why_none(), cure)
        else:
            cure = "Calls run on the CPU. A card needs its driver, and a container `--gpus all`."
            yield Finding("note", inventory.why_none(), cure)
    for card in cards:
        name = f"{card.device} ({card.name})"
        if card.total_mb is None or card.free_mb is None:
            cure = "Name it with device_id or device=…. Of a MIG card, name a slice in CUDA_VISIBLE_DEVICES."
            yield Finding(
                "warning", f"The memory of {name} cannot be read, so it is never picked automatically.", cure
            )
        elif card.free_mb < _NEARLY_FULL * card.total_mb:
            yield Finding(
                "warning",
                f"{name} has only {card.free_mb:,.0f} MB free.",
                "nvidia-smi shows who has the rest.",
            )


def check_torch(
    torch: dict[str, Any] | None, driver: nvml.Driver, cards: Sequence[Reading]
) -> Iterator[Finding]:
    if torch is None:
        if cards:
            yield Finding(
                "warning", "torch is not installed, so VRAM is neither measured nor capped.", _GET_TORCH
            )
    elif "failure" in torch:
        yield Finding("problem", f"torch could not be asked: {torch['failure']}", "Reinstall torch.")
    elif cards and torch["cuda"] is None:
        yield Finding(
            "problem", f"torch {torch['version']} is a CPU build, so calls will not use the GPU.", _GET_TORCH
        )
    elif torch["gpus"] < len(cards):
        text = f"torch sees {torch['gpus']} of the {len(cards)} GPUs."
        if driver.cuda is not None and int(torch["cuda"].split(".")[0]) > driver.cuda[0]:
            newest = f"{driver.cuda[0]}.{driver.cuda[1]}"
            text += f" It needs CUDA {torch['cuda']}, and the driver runs {newest} at most."
            yield Finding("problem", text, f"Update the driver. Or: {_GET_TORCH}")
        else:
            yield Finding("problem", text, '`python -c "import torch; torch.cuda.init()"` says why.')
    elif torch["gpus"] > len(cards):
        text = f"torch sees {torch['gpus']} GPUs and NVML {len(cards)}, so some cannot be picked."
        yield Finding("warning", text, "In a container, add `utility` to NVIDIA_DRIVER_CAPABILITIES.")
    for device, error in (torch or {}).get("errors", {}).items():
        cure = (
            _GET_TORCH
            if "kernel image" in error
            else "nvidia-smi shows whether it is full or held by another."
        )
        yield Finding("problem", f"torch cannot compute on {device}: {error}", cure)
