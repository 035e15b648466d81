"""Starts the fake GPU in a new worker: its weights, its torch mode, and the functions of `torch.cuda`."""

from __future__ import annotations

import threading
import types
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NoReturn

import torch

from .. import thread_modes
from ..lacks import EmulatorLimit
from . import marks, mode, streams

# torch's own functions, saved before the `spaces` client replaces them.
_asarray, _make_subclass = torch.asarray, torch.Tensor._make_subclass

_WITHOUT_EFFECT = (
    *("_cuda_emptyCache", "_cuda_ipc_collect", "_cuda_setMemoryFraction", "_cuda_set_sync_debug_mode"),
    *("_cuda_sleep", "_cuda_synchronize", "_cuda_clearCublasWorkspaces", "_host_emptyCache"),
    *("_cuda_record_memory_history", "_accelerator_synchronizeDevice", "_accelerator_setDeviceIndex"),
    *("_cuda_resetPeakMemoryStats", "_cuda_resetAccumulatedMemoryStats"),
    *("_accelerator_resetPeakStats", "_accelerator_exchangeDevice", "_accelerator_maybeExchangeDevice"),
)

_thread = threading.local()


def start(weights: Iterable[tuple[Any, Any]]) -> None:
    """Fake CUDA on every thread that starts from now on.

    `weights` pairs each of the client's placeholder tensors with the CPU tensor that has its values.
    """
    with torch._C.DisableTorchFunction():
        _fill_placeholders(weights)
    torch.asarray, torch.Tensor._make_subclass, torch.device = _asarray, _make_subclass, marks.Device
    _patch_cuda()
    _patch_streams()
    _patch_storages()
    _patch_kernel_choices()
    _patch_native_code()
    thread_modes.enter_on_new_threads(mode.FakeCudaMode)


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass


def _fill_placeholders(weights: Iterable[tuple[Any, Any]]) -> None:
    """Give each placeholder its values, with no copy.

    The app may still use the CPU tensor, so the mark goes on a second storage object for the same memory.
    """
    for placeholder, values in weights:
        storage = marks.storage_of(values)
        vars(storage).pop(marks.ON_GPU, None)
        with torch.inference_mode(placeholder.is_inference()):
            if storage is not values and storage.nbytes():
                view = storage[:], values.storage_offset(), values.shape, values.stride()
                placeholder.data = torch.empty(0, dtype=values.dtype, device=marks.CPU).set_(*view)
            else:
                placeholder.data = values.clone()
        marks.mark(placeholder)


def _patch_cuda() -> None:
    """Make `torch.cuda` act as if it had started. The client's constants still describe the GPU."""
    torch.cuda._initialized = True
    torch.cuda.default_generators = (torch.default_generator,)
    torch.cuda.random.device_count, torch.cuda.synchronize = torch.cuda.device_count, _do_nothing
    for name in _WITHOUT_EFFECT:
        setattr(torch._C, name, _do_nothing)
    torch._C._cuda_setDevice = marks.names_gpu
    torch._C._cuda_getDevice = torch._C._accelerator_getDeviceIndex = lambda: 0
    torch._C._cuda_memoryStats = lambda device: torch.cuda.memory.memory_stats_as_nested_dict()
    torch._C._cuda_getMemoryFraction = lambda device: 1.0
    torch._C._cuda_getAllocatorBackend = lambda: "native"
    torch._C._cuda_memorySnapshot = lambda *args: {"segments": [], "device_traces": []}
    torch._C._accelerator_getMemoryInfo = torch.cuda.mem_get_info
    torch._C._scatter = lambda tensor, *args: [tensor.cuda()]  # `DataParallel` calls it, even for one GPU.
    properties = _Properties(**vars(torch.cuda.get_device_properties(0)))
    torch.cuda.get_device_properties = lambda device=None: properties
    torch.cuda.CUDAGraph.__new__ = _refuse_graph


class _Properties(types.SimpleNamespace):
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"The emulator's GPU has no property {name}.")


def _patch_streams() -> None:
    torch.Stream, torch.Event = streams.Stream, streams.Event
    default = streams.Stream()
    torch.cuda.default_stream = lambda device=None: default
    torch.cuda.current_stream = lambda device=None: getattr(_thread, "stream", default)
    torch.cuda.set_stream = lambda stream: setattr(_thread, "stream", stream)
    torch._C._accelerator_getStream = torch.cuda.current_stream
    torch._C._accelerator_setStream = torch.cuda.set_stream
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = lambda: False


def _patch_storages() -> None:
    def device_of(storage: Any) -> Any:
        if hasattr(storage, marks.ON_GPU) and not mode.is_gpu_hidden():
            return marks.CUDA
        return torch._C.StorageBase.device.__get__(storage)

    torch.UntypedStorage.device = property(device_of)
    # With a handle, the web server's process starts CUDA to open the tensor, and fails as it does on a Space.
    torch.UntypedStorage._share_cuda_ = lambda self: (0, b"handle", self.nbytes(), 0, b"", 0, b"", False)


def _patch_kernel_choices() -> None:
    """Keep torch from choosing kernels that only CUDA has."""
    torch.backends.cudnn.is_acceptable = lambda tensor: False
    torch._C._set_sdp_use_math(True)
    torch._C._set_sdp_use_math = _do_nothing


def _patch_native_code() -> None:
    """Follow tensors through autograd and TorchScript, which run outside any torch mode."""
    torch.autograd._engine_run_backward = partial(mode.run_backward, torch.autograd._engine_run_backward)
    for script in (torch._C.ScriptFunction, torch._C.ScriptMethod):
        script.__call__ = _following_tensors(script.__call__)
    load = torch.jit.load

    def load_script(file: object, map_location: object = None, *args: Any, **kwargs: Any) -> Any:
        if marks.names_gpu(map_location):
            return load(file, "cpu", *args, **kwargs).cuda()
        return load(file, map_location, *args, **kwargs)

    torch.jit.load = load_script


def _following_tensors(call: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: mode.run_script(call, *args, **kwargs)


def _refuse_graph(*args: object, **kwargs: object) -> NoReturn:
    raise EmulatorLimit("CUDA graphs")
