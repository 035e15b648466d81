"""The private names of torch that gpu_dash uses, and its patches of torch.

Nothing here imports torch: the app has already imported it by the time any of these functions is called.
"""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any

_GLOBAL = "global_record_annotations"

_in_snapshot = threading.local()
_in_our_recording_call = threading.local()


def memory_snapshot() -> list[dict[str, Any]]:
    """Return `torch.cuda.memory_snapshot()`, without the import of torch's compiler that it would cause."""
    torch = sys.modules["torch"]
    _skip_compiler_import(torch)
    # The events of the app's own recording take up to seconds to read.
    options = (
        {"include_traces": False} if "include_traces" in _parameters_of(torch.cuda.memory_snapshot) else {}
    )
    _in_snapshot.active = True
    try:
        return list(torch.cuda.memory_snapshot(**options))
    finally:
        _in_snapshot.active = False


@functools.cache
def _skip_compiler_import(torch: Any) -> None:
    """Keep our CUDA memory snapshots from importing `torch._inductor`, which takes seconds.

    A snapshot asks torch for that module in order to name compiled frames, and torch imports it on request.
    """
    import_on_request = torch.__getattr__

    def get_attribute(name: str) -> Any:
        if name == "_inductor" and getattr(_in_snapshot, "active", False):
            raise AttributeError(name)
        return import_on_request(name)

    torch.__getattr__ = get_attribute


def is_recording_stacks() -> bool:
    """Return whether torch's CUDA allocator records a stack for each allocation, for us or for the app."""
    return bool(sys.modules["torch"]._C._cuda_isHistoryEnabled())


def start_recording_stacks() -> None:
    """Make torch's CUDA allocator keep the Python stack that allocated each live block of memory."""
    # Without this option, newer versions of torch leave a callback on this thread that no other thread can
    # remove.
    options = {_GLOBAL: True} if _GLOBAL in _parameters_of(_cuda_memory()._record_memory_history) else {}
    _set_recording("state", context="state", stacks="python", **options)


def stop_recording_stacks() -> None:
    _set_recording(None)


def _set_recording(enabled: str | None, **options: object) -> None:
    _in_our_recording_call.active = True
    try:
        _cuda_memory()._record_memory_history(enabled, **options)
    finally:
        _in_our_recording_call.active = False


@functools.cache
def on_apps_recording(callback: Callable[[], None]) -> None:
    """From now on, run `callback` just before the app itself starts or stops the recording of allocations."""

    def announcing(original: Callable[..., Any]) -> Callable[..., Any]:
        def record(*args: Any, **kwargs: Any) -> Any:
            if not getattr(_in_our_recording_call, "active", False):
                callback()
            return original(*args, **kwargs)

        return record

    native = sys.modules["torch"]._C
    for name in ("_cuda_record_memory_history", "_cuda_record_memory_history_legacy"):
        if hasattr(native, name):
            setattr(native, name, announcing(getattr(native, name)))


def observe_failed_allocations(observer: Callable[[int, int, int, int], None]) -> None:
    """Call `observer` on the thread of each failed CUDA allocation, before torch raises the error.

    It gets the GPU's index and three sizes in bytes: the request, the allocator's cap and the free memory.
    """
    sys.modules["torch"]._C._cuda_attach_out_of_memory_observer(observer)


def _cuda_memory() -> Any:
    return sys.modules["torch"].cuda.memory


@functools.lru_cache(maxsize=8)
def _parameters_of(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def call_when_cuda_starts(callback: Callable[[], object]) -> None:
    """Run `callback` when the app initialises CUDA, or now if it already has."""
    sys.modules["torch"].cuda._lazy_call(callback)


def function_modes() -> list[Any]:
    """Return the `TorchFunctionMode`s that this thread is in."""
    return list(sys.modules["torch"].overrides._get_current_function_mode_stack())


def untyped_storage(storage: Any) -> Any:
    """Return the storage inside a `TypedStorage`, with no deprecation warning."""
    return storage._untyped_storage


def device_type_of(storage: Any) -> str:
    """Return `"cpu"` or `"cuda"` for a typed or untyped storage, with no deprecation warning."""
    return str(getattr(storage, "_untyped_storage", storage).device.type)


def share_storage(storage: Any) -> tuple[int, int]:
    """Move a CPU storage into shared memory. Return its file descriptor (-1 if it has none) and size."""
    descriptor, size = storage._share_fd_cpu_()
    return descriptor, size


def storage_from_file(descriptor: int, size: int) -> Any:
    """Return a CPU storage that maps a shared memory file."""
    return sys.modules["torch"].UntypedStorage._new_shared_fd_cpu(descriptor, size)
