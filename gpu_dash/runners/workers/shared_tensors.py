"""Sends CPU tensors to and from a ZeroGPU worker through shared memory, as `spaces.GPU` does.

An argument's storage is moved into shared memory once, and the worker opens it through /proc. A result's
storage is sent as an open file. A tensor is copied instead if shared memory or file descriptors are running
out.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any

from ...compat import torch_internals
from ...compat.private_names import optional
from . import file_descriptors, serialization

_FEATURE = "shared memory for tensors"
_SHARED_MEMORY = "/dev/shm"

_serials = itertools.count()


def _reduce_storage(value: Any, share: Callable[[Any], Any]) -> Any:
    """Return how to pickle a CPU storage: in shared memory, through `share`, if possible, or else as a copy.

    torch pickles the rest of the tensor, so views stay views.
    """
    torch: Any = sys.modules.get("torch")
    if type(value) is getattr(torch, "TypedStorage", None):
        with optional(_FEATURE):
            if (storage := torch_internals.untyped_storage(value)).device.type == "cpu":
                return _rebuild_typed, (storage, value.dtype)
    elif type(value) is getattr(torch, "UntypedStorage", None) and value.device.type == "cpu":
        if not value.nbytes():
            return torch.UntypedStorage, ()
        shared = share(value) if _has_spare_file() else None
        return shared or (_rebuild_copy, (pickle.PickleBuffer(bytes_of(value)),))
    return NotImplemented


def _is_storage(value: object) -> bool:
    torch = sys.modules["torch"]
    return type(value) in (torch.TypedStorage, torch.UntypedStorage)


def _rebuild_typed(storage: Any, dtype: Any) -> Any:
    import torch

    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _rebuild_copy(data: bytes) -> Any:
    import torch

    storage = torch.UntypedStorage(len(data))
    bytes_of(storage)[:] = data
    return storage


def _has_spare_file() -> bool:
    with contextlib.suppress(OSError):
        os.close(probe := os.open(os.devnull, os.O_RDONLY))
        return file_descriptors.is_spare(probe)
    return False


def bytes_of(storage: Any) -> memoryview:
    """Return the memory of a CPU storage, with no copy. The caller keeps the storage alive."""
    return memoryview((ctypes.c_ubyte * storage.nbytes()).from_address(storage.data_ptr())).cast("B")


def _storage_from_file(descriptor: int, size: int) -> Any:
    """Return a storage with this file's bytes.

    The file is memory-mapped only if many file descriptors are free, since a mapping keeps a descriptor open.
    If few are free, the bytes are copied.
    """
    import torch

    with contextlib.suppress(Exception):
        os.close(probe := os.dup(descriptor))
        # Halve the number: each file being loaded also has a temporary descriptor open.
        if file_descriptors.is_spare(probe // 2):
            return torch_internals.storage_from_file(descriptor, size)
    storage, done = torch.UntypedStorage(size), 0
    while done < size:
        if not (count := os.preadv(descriptor, [bytes_of(storage)[done:]], done)):
            raise EOFError("A tensor's shared memory is shorter than the tensor.")
        done += count
    return storage


class Arguments:
    """Pickles the tensors in one call's arguments, and holds references to keep their shared memory alive."""

    def __init__(self) -> None:
        self._storages: list[Any] = []

    def reduce(self, value: object) -> Any:
        return _reduce_storage(value, self._share)

    def _share(self, storage: Any) -> Any:
        with optional(_FEATURE):
            if storage.is_shared() or _has_room(storage.nbytes()):
                descriptor, size = torch_internals.share_storage(storage)
                if descriptor >= 0:  # A storage that the app mapped from a file has no descriptor.
                    path = f"/proc/{os.getpid()}/fd/{descriptor}"
                    os.close(os.open(path, os.O_RDWR))  # Some sandboxes refuse this.
                    self._storages.append(storage)
                    return _open_argument_storage, (path, os.fstat(descriptor).st_ino, size)
        return None


def _has_room(size: int) -> bool:
    """Return whether /dev/shm has room for twice this size. A write to a full /dev/shm kills the process."""
    free = os.statvfs(_SHARED_MEMORY)
    return 2 * size <= free.f_bavail * free.f_frsize


def _open_argument_storage(path: str, inode: int, size: int) -> Any:
    descriptor = os.open(path, os.O_RDWR)
    try:
        if os.fstat(descriptor).st_ino != inode:
            raise OSError("A tensor's memory was replaced while its call was waiting.")
        return _storage_from_file(descriptor, size)
    finally:
        os.close(descriptor)


def dumps_result(call_id: str, value: object) -> bytes:
    """In a worker, pickle a result and send the memory of its tensors to the web process."""
    if type(value) is str or not hasattr(sys.modules.get("torch"), "TypedStorage"):
        return serialization.dumps(value)
    result = _Result(f"{call_id}-{next(_serials)}")
    try:
        data = serialization.dumps(value, result.reduce)
        if not result.files:
            return data
        file_descriptors.send(result.key, result.files)
        return pickle.dumps(_WithFiles(result.key, len(result.files), data), pickle.HIGHEST_PROTOCOL)
    except OSError:
        return serialization.dumps(value)
    finally:
        for descriptor in result.files:
            os.close(descriptor)


class _Result:
    """Pickles the tensors in one result, and collects the files that hold their memory."""

    def __init__(self, key: str) -> None:
        self.key = key
        self.files: list[int] = []

    def reduce(self, value: object) -> Any:
        if _is_storage(value) and torch_internals.device_type_of(value) == "cuda":
            raise pickle.PicklingError("A tensor on cuda cannot leave the worker. Call .cpu() on it.")
        return _reduce_storage(value, self._share)

    def _share(self, storage: Any) -> Any:
        reduced = _open_result_storage, (self.key, len(self.files), storage.nbytes())
        with optional(_FEATURE):
            if storage.is_shared() and (descriptor := torch_internals.share_storage(storage)[0]) >= 0:
                self.files.append(os.dup(descriptor))
                return reduced
        # Copy the storage, because a stream may go on to change a tensor that it has yielded.
        self.files.append(os.memfd_create("gpu-dash-tensor"))
        with open(self.files[-1], "wb", closefd=False) as file:
            file.write(bytes_of(storage))
        return reduced


class _WithFiles:
    """Unpickles as the result itself. The files sent with the result stay open while it is unpickled."""

    def __init__(self, key: str, count: int, data: bytes) -> None:
        self._parts = key, count, data

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, self._parts


_loading: dict[str, list[int]] = {}


def _load(key: str, count: int, data: bytes) -> Any:
    _loading[key] = file_descriptors.take(key, count)
    try:
        return pickle.loads(data)
    finally:
        for descriptor in _loading.pop(key):
            os.close(descriptor)


def _open_result_storage(key: str, index: int, size: int) -> Any:
    return _storage_from_file(_loading[key][index], size)
