"""Things for a decorated function to do."""

import contextlib
import os
import time

MB = 2**20


def spin():
    while True:
        pass


def block_in_c():
    """Make the file `ready`, and wait for `unblock`. No Python runs in between, so no interrupt can land."""
    with contextlib.suppress(FileExistsError):
        os.mkfifo("gate")
    list(map(os.close, map(os.open, ["ready", "gate"], [os.O_CREAT, os.O_RDONLY])))


def unblock():
    """Let go every thread that is in `block_in_c`, or about to be."""
    gate = os.open("gate", os.O_RDWR)
    os.close(os.open("gate.new", os.O_CREAT))
    os.replace("gate.new", "gate")
    os.close(gate)


def fill(megabytes):
    """Memory whose every page has been written, so that it is resident."""
    return b"x" * (megabytes * MB)


def grow(limit_mb=2000):
    held = []
    for _ in range(limit_mb // 8):
        held.append(fill(8))
        time.sleep(0.002)


def vram(torch, megabytes, device="cuda"):
    """Allocate a tensor of that size on the GPU, and write nothing to it."""
    return torch.empty(megabytes * MB, dtype=torch.uint8, device=device)
