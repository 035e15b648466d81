"""Fakes CUDA inside an emulated worker. Tensors stay in RAM, and an attribute marks those "on the GPU".

The `spaces` client has its own fake CUDA, which the web server's process still uses. That fake creates an
alias of every tensor, which makes a language model several times slower. A worker that used the client's fake
could reach its time limit through no fault of the app.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ..compat import threading_internals

_MARK = "_zerogpu"
"""The attribute that marks a tensor's storage as being on the GPU.

The `spaces` client uses the same attribute name, and reports a marked storage as a CUDA storage. So if a
worker returns a marked tensor, unpickling it fails in the web server's process, as it does on a Space.
"""
_CUDA = torch.device("cuda", 0)
_CPU = torch.device("cpu")
_SAME_DEVICE_OPS = {
    *("linear", "embedding", "conv1d", "conv2d", "conv3d", "matmul", "mm", "bmm"),
    *("add", "sub", "mul", "div", "cat", "stack"),
}
"""The operations that fail when their inputs are on different devices."""
_GET_DEVICE = torch.Tensor.device.__get__

# torch's original functions, saved before the `spaces` client replaces them with versions that create
# aliases.
_asarray, _make_subclass = torch.asarray, torch.Tensor._make_subclass


def start(aliases: Iterable[tuple[Any, Any]]) -> None:
    """Start faking CUDA on every thread that starts from now on.

    `aliases` pairs each of the client's fake CUDA tensors with the CPU tensor that holds its real weights.
    Each fake tensor gets those weights as its data.
    """
    with torch._C.DisableTorchFunction():
        for alias, weights in aliases:
            alias.data = weights
            _mark(alias)
    torch.asarray, torch.Tensor._make_subclass = _asarray, _make_subclass
    torch.Generator = _CpuGeneratorMeta("Generator", (), {})
    threading_internals.add_start_hook(lambda thread: threading_internals.wrap_run(thread, _run_in_mode))


def _run_in_mode(run: threading_internals.Run) -> None:
    with _FakeCudaMode():
        run()


class _CpuGeneratorMeta(type):
    """Makes the replacement for `torch.Generator` return a CPU generator when it is asked for CUDA."""

    _real = torch.Generator

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls._real)

    def __call__(cls, device: object = "cpu") -> Any:
        return cls._real("cpu" if _is_cuda(device) else device)


class _FakeCudaMode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Runs every torch operation on the CPU, and marks the results that would be on the GPU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__" and func == _GET_DEVICE and _is_marked(args[0]):
            return _CUDA
        if name in ("to", "cuda", "cpu", "type_as"):
            return _move(func, name, args, kwargs)
        if name in ("numpy", "__array__") and _is_marked(args[0]) and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        device = None if name == "_parse_to" else kwargs.get("device")
        if device is not None and _is_cuda(device):
            kwargs = kwargs | {"device": _CPU}
        result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor | tuple | list):
            inputs = list(_tensors((*args, *kwargs.values())))
            if device is None:
                # For indexing and `copy_`, only the first tensor decides the result's device.
                deciding = inputs[:1] if name in ("__getitem__", "copy_") else inputs
                if any(map(_is_marked, deciding)):
                    _check_same_device(name, inputs)
                    for tensor in _tensors((result,)):
                        _mark(tensor)
            elif isinstance(result, torch.Tensor):
                return _on_device(result, _is_cuda(device), inputs)
        return result


def _move(func: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
    """Emulate `Tensor.to`, `cuda`, `cpu` and `type_as`."""
    tensor, *rest = args
    if name in ("cuda", "cpu"):
        return _on_device(tensor, name == "cuda", [tensor])
    if kwargs.get("device") is not None:
        device = kwargs["device"]
        kwargs = kwargs | {"device": _CPU if _is_cuda(device) else device}
    elif rest and isinstance(rest[0], torch.Tensor):
        device = _CUDA if _is_marked(rest[0]) else _CPU
    elif rest and isinstance(rest[0], str | int | torch.device):
        device = rest[0]
        rest[0] = _CPU if _is_cuda(device) else device
    else:
        device = _CUDA if _is_marked(tensor) else _CPU
    return _on_device(func(tensor, *rest, **kwargs), _is_cuda(device), [tensor])


def _on_device(tensor: Any, on_cuda: bool, sources: list[Any]) -> Any:
    """Move the tensor to the fake GPU or to the CPU. Changing device makes a copy, as with a real GPU."""
    if _is_marked(tensor) != on_cuda:
        if any(_storage(source) is _storage(tensor) for source in sources):
            tensor = tensor.clone()
        if on_cuda:
            _mark(tensor)
    return tensor


def _check_same_device(name: str, inputs: list[Any]) -> None:
    if name in _SAME_DEVICE_OPS and any(t.dim() and t.numel() and not _is_marked(t) for t in inputs):
        raise RuntimeError("Expected all tensors to be on the same device, but found cuda:0 and cpu!")


def _is_cuda(device: object) -> bool:
    return isinstance(device, int) or str(device).startswith("cuda")


def _tensors(values: Iterable[object]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from (item for item in value if isinstance(item, torch.Tensor))


def _storage(tensor: Any) -> Any:
    try:
        return tensor.untyped_storage()
    except RuntimeError:  # A sparse tensor has no storage, so the tensor itself is marked.
        return tensor


def _is_marked(tensor: Any) -> bool:
    return hasattr(_storage(tensor), _MARK)


def _mark(tensor: Any) -> None:
    setattr(_storage(tensor), _MARK, True)
