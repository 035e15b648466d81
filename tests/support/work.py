"""Things for a decorated function to do."""

import time

MB = 2**20


def spin():
    while True:
        pass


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
