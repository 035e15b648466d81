"""Handles the placeholder tensors that stand for weights on `cuda` in ZeroGPU's web process.

Only a worker has the real values. In the web process, reading a placeholder outside the main thread gives
zeros and no error. So a placeholder is sent to a worker as a reference to the worker's own copy, and a CPU
`fallback` function that uses a placeholder gets an error.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import threading
import weakref
import zlib
from collections.abc import Iterator
from typing import Any

from ..compat import spaces_internals, threading_internals
from ..compat.torch_arguments import tensors_in
from ..errors import GPUDashError
from .workers import shared_tensors

_serials = itertools.count()
_last_serial = -1
_by_serial: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_serial_by_id: dict[int, int] = {}
_guarded = threading.local()


class References:
    """Pickles each placeholder tensor in a call's arguments, such as a model in `self`, as a reference."""

    def __init__(self) -> None:
        self._placeholders = placeholders = spaces_internals.cuda_placeholders()
        self.at_startup = bool(placeholders) and spaces_internals.in_torch_modes()
        """Whether the calling thread can still change weights. At launch, `spaces` packs them to disk."""
        self.newest = -1
        self.checksums: dict[int, int | None] = {}
        # Number all the placeholders now, so that a worker forked now knows every placeholder.
        if len(placeholders) != len(_by_serial):
            for tensor in list(placeholders.keys()):
                _serial_of(tensor)
        self.known = _last_serial

    def reduce(self, value: object) -> Any:
        if (
            not self._placeholders
            or not isinstance(value, sys.modules["torch"].Tensor)
            or value not in self._placeholders
        ):
            return NotImplemented
        serial = _serial_of(value)
        self.newest, self.known = max(self.newest, serial), max(self.known, serial)
        if self.at_startup and (real := self._placeholders[value]) is not None:
            self.checksums[serial] = _checksum(real)
        return _inherited, (serial,)


def _checksum(tensor: Any) -> int | None:
    """Return a checksum of the tensor's values. torch's version counter misses a write through `.data`."""
    with contextlib.suppress(Exception):  # A sparse or quantized tensor has no storage of its own.
        storage = tensor.untyped_storage()
        if storage.data_ptr():
            return zlib.crc32(shared_tensors.bytes_of(storage))
    return None


class Inherited:
    """Remembers which weights the workers of one function inherited when they were forked."""

    def __init__(self) -> None:
        self._known: int | None = None
        self._checksums: dict[int, int | None] | None = None

    def lacks(self, wanted: References) -> bool:
        """Return whether the call refers to weights that were moved to cuda, or changed, after the fork."""
        changed = self._checksums is not None and not wanted.checksums.items() <= self._checksums.items()
        return self._known is not None and (changed or wanted.newest > self._known)

    def renew(self, sent: References) -> None:
        """Record this call's weights as those that new workers inherit.

        Call this when the function has no workers.
        """
        self._known, self._checksums = sent.known, sent.checksums if sent.at_startup else None


def _serial_of(tensor: object) -> int:
    """Return the number by which both the web process and its workers know a placeholder tensor."""
    global _last_serial
    serial = _serial_by_id.get(id(tensor), -1)
    if _by_serial.get(serial) is not tensor:
        _last_serial = serial = _serial_by_id[id(tensor)] = next(_serials)
        _by_serial[serial] = tensor
    return serial


def _inherited(serial: int) -> Any:
    try:
        return _by_serial[serial]
    except KeyError:
        raise LookupError("it holds a tensor that was moved to cuda after the worker started") from None


@contextlib.contextmanager
def forbid_use(name: str) -> Iterator[None]:
    """Make any use of a placeholder tensor raise, on this thread and on the threads that it starts."""
    placeholders = spaces_internals.cuda_placeholders()
    if not placeholders:
        yield
        return
    threading_internals.add_start_hook(_guard_new_thread)
    with _guarding(_mode_class()(name, {id(tensor): tensor for tensor in list(placeholders.keys())})):
        yield


@contextlib.contextmanager
def _guarding(mode: Any) -> Iterator[None]:
    _guarded.mode = mode
    try:
        with mode:
            yield
    finally:
        _guarded.mode = None


@functools.cache
def _mode_class() -> Any:
    """Return a torch mode class that raises when a placeholder tensor is used.

    The torch mode of `spaces` raises too, but it makes a model on the CPU several times slower.
    """
    import torch

    class Mode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __init__(self, name: str, placeholders: dict[int, Any]) -> None:
            self.name, self.placeholders = name, placeholders

        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            if any(id(tensor) in self.placeholders for tensor in tensors_in((*args, *kwargs.values()))):
                raise GPUDashError(
                    f"The fallback of {self.name} used weights that were moved to cuda. On ZeroGPU those "
                    "exist only in a GPU worker. Give the fallback a copy that stays on the CPU."
                )
            return func(*args, **kwargs)

    return Mode


def _guard_new_thread(thread: threading.Thread) -> None:
    """Apply this thread's check for placeholder tensors, a torch mode, to a thread that it starts.

    torch's modes are thread-local, so the helper thread of a streaming `fallback` would not be checked
    without this.
    """
    if (mode := getattr(_guarded, "mode", None)) is None or threading_internals.is_gpu_dash_thread(thread):
        return

    def run_guarded(run: threading_internals.Run) -> None:
        with _guarding(mode):
            run()

    threading_internals.wrap_run(thread, run_guarded)
