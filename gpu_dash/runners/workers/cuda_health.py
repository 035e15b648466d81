"""Detects whether a call has broken its worker's CUDA context.

After a device-side assert or an illegal address, every CUDA call fails until the process ends.
"""

from __future__ import annotations

from ...core.failures import Failure
from ...devices import cuda

_LASTING_ERRORS = (
    "device-side assert triggered",
    "an illegal memory access was encountered",
    "an illegal instruction was encountered",
    "CUDA error: misaligned address",
    "unspecified launch failure",
    "the launch timed out and was terminated",
    "uncorrectable ECC error encountered",
)


def is_broken(device: str, failure: Failure | None) -> bool:
    """Return whether the call's failure names a permanent CUDA error, or CUDA reports an error now."""
    if failure is not None and any(text in failure.message for text in _LASTING_ERRORS):
        return True
    if (torch := cuda.initialised_torch()) is None:
        return False
    try:
        # Unlike `synchronize`, this does not wait for CUDA kernels that are still running.
        torch.cuda.current_stream(None if device == "cpu" else device).query()
    except Exception:
        return True
    return False
