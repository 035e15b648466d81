"""Makes any build of torch act in the web server's process as a CUDA build does on a Space.

There, the `spaces` client answers questions about the GPU, and raises if CUDA is really started.
"""

from __future__ import annotations

import importlib
import os
import types
from typing import Any
from unittest import mock

import torch

from .. import imports, lacks, thread_modes
from . import compiling, marks, streams, tensor_types

_CUDA_VERSION = "12.8"
_NEEDING_CUDA = (
    *("_cuda_setDevice", "_cuda_resetPeakMemoryStats", "_cuda_resetAccumulatedMemoryStats"),
    *("_accelerator_getDeviceIndex", "_accelerator_synchronizeDevice"),
)


def import_client() -> None:
    """Import `spaces`, and fill in the parts of CUDA that it leaves to torch."""
    _NoDriverMode().__enter__()
    thread_modes.enter_on_new_threads(_NoDriverMode)
    torch.version.cuda = torch.version.cuda or _CUDA_VERSION
    torch.cuda._is_in_bad_fork = _not_in_bad_fork
    torch._C._cuda_init = None
    importlib.import_module("spaces")
    _patch_cuda()
    os.environ.setdefault("DISABLE_KERNEL_MAPPING", "1")  # Or transformers would download CUDA kernels.
    imports.intercept("bitsandbytes", _import_without_gpu)
    tensor_types.patch()
    compiling.patch()


def _not_in_bad_fork() -> bool:  # The client pickles this function, so it cannot be a lambda.
    return False


def _patch_cuda() -> None:
    for module in (torch.cuda, torch.cuda.memory, torch.cuda.random):
        module._lazy_init = _start_cuda
    for name in _NEEDING_CUDA:
        setattr(torch._C, name, _start_cuda)
    torch._C._accelerator_getAccelerator = lambda: marks.Device("cuda")
    torch._C._accelerator_isAllocatorInitialized = lambda: False
    torch.Generator = marks.Generator
    torch.cuda.Stream, torch.cuda.Event = streams.Stream, streams.Event
    torch.cuda.get_arch_list = lambda: ["sm_{}{}".format(*torch.cuda.get_device_capability())]
    torch.cuda.nvtx._nvtx = types.SimpleNamespace(
        **dict.fromkeys(("rangePushA", "rangePop", "rangeStartA", "rangeEnd", "markA"), lambda *args: 0)
    )


def _start_cuda(*args: object) -> None:
    if not torch.cuda.is_initialized():
        torch._C._cuda_init()  # The client has made this raise.


def _import_without_gpu(module: Any, load: imports.Load) -> None:
    """Import a library that loads CUDA kernels if it sees a GPU, and its CPU kernels if it does not."""
    with mock.patch.object(torch.cuda, "is_available", lambda: False):
        load()


class _NoDriverMode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Replaces torch's complaints about its own build with the error that a Space has for using CUDA."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except RuntimeError as error:
            if not lacks.NEEDS_GPU.search(str(error)):
                raise
        return torch._C._cuda_init()
