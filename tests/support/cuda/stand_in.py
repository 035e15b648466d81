"""Tells a test whether it runs on the stand-in, and does what differs between that and a real card."""

import contextlib
import ctypes
import os


def is_active() -> bool:
    """Return whether launch.py started this process, or one of its ancestors."""
    return "STAND_IN_CUDA_CARDS" in os.environ


def is_mig() -> bool:
    """Return whether this is the stand-in's MIG slice, where running out raises an NVML assertion."""
    return os.environ.get("STAND_IN_CUDA_MIG") == "1"


def break_context() -> None:
    """Make all later CUDA work in this process fail, and raise nothing. It works on a real card too."""
    import torch

    values = torch.zeros(1, device="cuda")
    if is_active():
        ctypes.CDLL("libcuda.so.1").stand_in_break_context()
        return
    with contextlib.suppress(RuntimeError):
        values[torch.tensor([1], device="cuda")].item()  # The kernel asserts that the index is in range.
