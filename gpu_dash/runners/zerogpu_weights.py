"""Weights that the app has moved to `cuda`, as ZeroGPU's web process sees them: hollow tensors.

Only a worker has their values. Off the main thread they read as zeros, with no error. So they cross to
a worker by reference, and a fallback that touches one is stopped.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import threading
import weakref
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from ..compat import spaces_internals, threading_internals
from ..errors import GPUDashError
from .workers import shared_tensors

_serials = itertools.count()
_last_serial = -1
_by_serial: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_serial_by_id: dict[int, int] = {}
_guarded = threading.local()


class References:
    """Reduces the hollow tensors in one call's arguments, such as a `self` that holds a model."""

    def __init__(self) -> None:
        self._hollow = hollow = spaces_internals.cuda_placeholders()
        self.at_startup = bool(hollow) and spaces_internals.in_torch_modes()
        """The call is made on the thread that can change weights, until the launch packs them."""
        self.newest = -1
        self.checksums: dict[int, int | None] = {}
        if len(hollow) != len(_by_serial):  # All at once, so that a worker forked now knows every one.
            for tensor in list(hollow.keys()):
                _serial_of(tensor)
        self.known = _last_serial

    def reduce(self, value: object) -> Any:
        if (
            not self._hollow
            or not isinstance(value, sys.modules["torch"].Tensor)
            or value not in self._hollow
        ):
            return NotImplemented
        serial = _serial_of(value)
        self.newest, self.known = max(self.newest, serial), max(self.known, serial)
        if self.at_startup and (real := self._hollow[value]) is not None:
            self.checksums[serial] = _checksum(real)
        return _inherited, (serial,)


def _checksum(tensor: Any) -> int | None:
    """A tensor's version counter would not do, as it misses a write through `.data`."""
    with contextlib.suppress(Exception):  # A sparse or quantized tensor has no storage of its own.
        storage = tensor.untyped_storage()
        if storage.data_ptr():
            return zlib.crc32(shared_tensors.bytes_of(storage))
    return None


class Inherited:
    """What the workers of one function were given of the weights when they were forked."""

    def __init__(self) -> None:
        self._known: int | None = None
        self._checksums: dict[int, int | None] | None = None

    def lacks(self, wanted: References) -> bool:
        """Return whether the call refers to weights that have been moved or changed since then."""
        changed = self._checksums is not None and not wanted.checksums.items() <= self._checksums.items()
        return self._known is not None and (changed or wanted.newest > self._known)

    def renew(self, sent: References) -> None:
        """Note that there are no workers, so the next one is forked for this call."""
        self._known, self._checksums = sent.known, sent.checksums if sent.at_startup else None


def _serial_of(tensor: object) -> int:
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
    """Make any use of these weights raise, on this thread and on the threads that it starts."""
    hollow = spaces_internals.cuda_placeholders()
    if not hollow:
        yield
        return
    threading_internals.add_start_hook(_guard_new_thread)
    with _guarding(_mode_class()(name, {id(tensor): tensor for tensor in list(hollow.keys())})):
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
    """The client's own mode raises too, but it slows a model on the CPU several times over."""
    import torch

    class Mode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __init__(self, name: str, hollow: dict[int, Any]) -> None:
            self.name, self.hollow = name, hollow

        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if self.touches(args) or (kwargs and self.touches(kwargs.values())):
                raise GPUDashError(
                    f"The fallback of {self.name} used weights that were moved to cuda. On ZeroGPU those "
                    "exist only in a GPU worker. Give the fallback a copy that stays on the CPU."
                )
            return func(*args, **(kwargs or {}))

        def touches(self, values: Iterable[object]) -> bool:
            for value in values:
                if id(value) in self.hollow or (isinstance(value, tuple | list) and self.touches(value)):
                    return True
            return False

    return Mode


def _guard_new_thread(thread: threading.Thread) -> None:
    """Pass the guard on: torch's modes are thread-local, and a streaming fallback uses a helper thread."""
    if (mode := getattr(_guarded, "mode", None)) is None or threading_internals.is_ours(thread):
        return

    def run_guarded(run: threading_internals.Run) -> None:
        with _guarding(mode):
            run()

    threading_internals.wrap_run(thread, run_guarded)
