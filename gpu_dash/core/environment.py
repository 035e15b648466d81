"""Detects the platform from environment variables alone, so that CUDA is never initialised."""

from __future__ import annotations

import os
from typing import Literal

EMULATOR_VARIABLE = "_GPU_DASH_EMULATOR"
REAL_GPU_VARIABLE = "_GPU_DASH_EMULATOR_REAL_GPU"
REPLAY_VARIABLE = "_GPU_DASH_REPLAY"

Platform = Literal["zerogpu", "space", "local"]


def is_zerogpu() -> bool:
    """Return whether this is ZeroGPU. `SPACES_ZERO_GPU` is read exactly as `spaces` reads it."""
    return os.environ.get("SPACES_ZERO_GPU", "").lower() in ("1", "t", "true")


def is_emulated() -> bool:
    return is_zerogpu() and EMULATOR_VARIABLE in os.environ


def has_fake_gpu() -> bool:
    """Return whether the emulator uses the CPU as its GPU. With `--device cuda`, the GPU is real."""
    return is_emulated() and REAL_GPU_VARIABLE not in os.environ


def replay_folder() -> str | None:
    """Under `gpu-dash replay`, return the temporary folder that takes the place of the app's history."""
    return os.environ.get(REPLAY_VARIABLE)


def is_space() -> bool:
    return bool(os.environ.get("SPACE_ID"))


def space_hosts() -> list[str]:
    """Return the host names of this Space. It has several if it has a custom domain."""
    return os.environ.get("SPACE_HOST", "").replace(",", " ").split()


def platform() -> Platform:
    if is_zerogpu():
        return "zerogpu"
    return "space" if is_space() else "local"


def label() -> str:
    """Return the platform's name, as it is shown to users."""
    if is_zerogpu():
        return "ZeroGPU (emulated)" if is_emulated() else "ZeroGPU"
    return "Space" if is_space() else "Local"
