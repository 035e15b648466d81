"""CUDA inside an emulated worker: tensors stay in RAM, and those "on the GPU" carry a mark.

The client's own pretence, which the web process keeps, makes a shadow of every tensor. That slows a
language model several times over, so a worker would meet its time limit for no fault of the app's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ..compat import threading_internals

_MARK = "_zerogpu"
"""The client's name: it reports such a storage as CUDA's, so that one fails to unpickle, as on a Space."""
_CUDA = torch.device("cuda", 0)
_CPU = torch.device("cpu")
_SAME_DEVICE = {
    *("linear", "embedding", "conv1d", "conv2d", "conv3d", "matmul", "mm", "bmm"),
    *("add", "sub", "mul", "div", "cat", "stack"),
}
_GET_DEVICE = torch.Tensor.device.__get__

# From before the client replaces them with forms that make shadows.
_asarray, _make_subclass = torch.asarray, torch.Tensor._make_subclass


def start(shadows: Iterable[tuple[Any, Any]]) -> None:
    """Give each shadow its weights back, and pretend on every thread that starts from now on."""
    with torch._C.DisableTorchFunction():
        for shadow, weights in shadows:
            shadow.data = weights
            _mark(shadow)
    torch.asarray, torch.Tensor._make_subclass = _asarray, _make_subclass
    torch.Generator = _AnyGenerator("Generator", (), {})
    threading_internals.add_start_hook(lambda thread: threading_internals.wrap_run(thread, _run_in_mode))


def _run_in_mode(run: threading_internals.Run) -> None:
    with _Mode():
        run()


class _AnyGenerator(type):
    _real = torch.Generator

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls._real)

    def __call__(cls, device: object = "cpu") -> Any:
        return cls._real("cpu" if _is_cuda(device) else device)


class _Mode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__" and func == _GET_DEVICE and _marked(args[0]):
            return _CUDA
        if name in ("to", "cuda", "cpu", "type_as"):
            return _move(func, name, args, kwargs)
        if name in ("numpy", "__array__") and _marked(args[0]) and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        device = None if name == "_parse_to" else kwargs.get("device")
        if device is not None and _is_cuda(device):
            kwargs = kwargs | {"device": _CPU}
        result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor | tuple | list):
            inputs = list(_tensors((*args, *kwargs.values())))
            if device is None:
                # An index or a source may be anywhere: the tensor that is acted on decides.
                deciding = inputs[:1] if name in ("__getitem__", "copy_") else inputs
                if any(map(_marked, deciding)):
                    _check_same_device(name, inputs)
                    for tensor in _tensors((result,)):
                        _mark(tensor)
            elif isinstance(result, torch.Tensor):
                return _placed(result, _is_cuda(device), inputs)
        return result


def _move(func: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
    tensor, *rest = args
    if name in ("cuda", "cpu"):
        return _placed(tensor, name == "cuda", [tensor])
    if kwargs.get("device") is not None:
        device = kwargs["device"]
        kwargs = kwargs | {"device": _CPU if _is_cuda(device) else device}
    elif rest and isinstance(rest[0], torch.Tensor):
        device = _CUDA if _marked(rest[0]) else _CPU
    elif rest and isinstance(rest[0], str | int | torch.device):
        device = rest[0]
        rest[0] = _CPU if _is_cuda(device) else device
    else:
        device = _CUDA if _marked(tensor) else _CPU
    return _placed(func(tensor, *rest, **kwargs), _is_cuda(device), [tensor])


def _placed(tensor: Any, on_cuda: bool, sources: list[Any]) -> Any:
    """Crossing to or from the GPU makes a copy, as it does on a card."""
    if _marked(tensor) != on_cuda:
        if any(_storage(source) is _storage(tensor) for source in sources):
            tensor = tensor.clone()
        if on_cuda:
            _mark(tensor)
    return tensor


def _check_same_device(name: str, inputs: list[Any]) -> None:
    if name in _SAME_DEVICE and any(t.dim() and t.numel() and not _marked(t) for t in inputs):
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
    except RuntimeError:  # Sparse tensors have none, so each carries its own mark.
        return tensor


def _marked(tensor: Any) -> bool:
    return hasattr(_storage(tensor), _MARK)


def _mark(tensor: Any) -> None:
    setattr(_storage(tensor), _MARK, True)
