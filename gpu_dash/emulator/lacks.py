"""Recognises the errors that come from the emulator's lack of a GPU, and not from the app."""

from __future__ import annotations

import dis
import re

from ..core import environment, failures, tracebacks
from ..core.failures import Failure
from . import notices

CAUSE = "emulator_limit"

NEEDS_GPU = re.compile(
    # A build of torch without CUDA.
    r"not compiled with CUDA|not linked with support for cuda|without ATen_cuda|requires CUDA support"
    r"|dummy base class|'torch\._C' has no attribute '_cuda"
    r"|Cannot access accelerator device|pin_memory=True requires|arguments from the '\w*CUDA' backend"
    # A build with CUDA, or another library, that finds no driver.
    r"|No CUDA GPUs are available|Found no NVIDIA driver|CUDA driver version is insufficient"
    r"|NVML Shared Library Not Found|No such file or directory: 'nvidia-smi'|The emulator's GPU has no"
    r"|Cannot find a build variant for this system"
    r"|no CUDA-capable device|0 active drivers|lib(cuda|cudart|cublas|cudnn|nvrtc|\w+_cuda)\.so"
)
"""Matches the errors of code that has reached for the real CUDA."""

_NEEDS_CUDA_TENSOR = re.compile(
    r"arguments from the '\w*CPU' backend|not implemented (for|on) (the )?CPU"
    r"|must be (a |on (a |the )?)?(CUDA|GPU)|Expected \S*is_cuda\(\) to be true"
    r"|cannot be accessed from Triton",
    re.IGNORECASE,
)
"""Matches the errors of a kernel that exists only for CUDA, and has been given a tensor in RAM."""


class EmulatorLimit(RuntimeError):
    """The app has asked for something that only a real GPU can do."""

    def __init__(self, what: str) -> None:
        super().__init__(f"The emulator cannot run {what} without a GPU.")


def is_emulator_limit(error: BaseException) -> bool:
    """Return whether the fake GPU is what caused this error, or one that led to it."""
    return environment.has_fake_gpu() and any(map(_needs_real_gpu, tracebacks.chain_of(error)))


def _needs_real_gpu(error: BaseException) -> bool:
    if isinstance(error, EmulatorLimit):
        return True
    text = tracebacks.message_of(error)
    return bool(NEEDS_GPU.search(text) or _NEEDS_CUDA_TENSOR.search(text)) and not _is_raised_by_app(error)


def _is_raised_by_app(error: BaseException) -> bool:
    """Return whether the error comes from a `raise` or an `assert` in the app's own code."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or not notices.is_app_file((code := last.tb_frame.f_code).co_filename):
        return False
    return dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def warn_if_emulator_limit(error: BaseException) -> None:
    if is_emulator_limit(error):
        notices.warn(
            f"This {type(error).__name__} is the emulator's lack, and not the app's fault. The code needs "
            "a real GPU: try it with --device cuda, or on a Space."
        )


def as_failure(error: BaseException) -> Failure:
    """Return the failure to record for an error that the fake GPU caused."""
    failure = failures.from_exception(error, "platform_error")._replace(cause=CAUSE)
    if isinstance(error, EmulatorLimit):
        return failure
    return failure._replace(message=f"The emulator cannot run this without a GPU. {failure.message}")
