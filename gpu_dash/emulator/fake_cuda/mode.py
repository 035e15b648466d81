"""The torch mode that runs a worker's operations on the CPU, and marks the results that belong on the GPU."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy
import torch
from torch.utils._device import _device_constructors

from ...compat import torch_internals
from ...compat.torch_arguments import tensors_in
from . import device_check, marks, precision
from .marks import CPU, CUDA, is_on_gpu

Function = Callable[..., Any]
Handler = Callable[[Function, Any, Any], Any]

_PROPERTIES = {"device": CUDA, "is_cuda": True, "is_cpu": False}
"""The value of each tensor property on the GPU."""
_KEEP_THE_DEVICE = {"tensor", "as_tensor", "asarray"}
_TAKE_LENGTHS = {
    *("_pack_padded_sequence", "_pad_packed_sequence", "tensor_split"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu"),
}
"""The functions whose second argument may be lengths or indices, which must stay on the CPU."""

_thread = threading.local()


@contextlib.contextmanager
def hiding_the_gpu() -> Iterator[None]:
    """Show every tensor as a CPU tensor on this thread, while torch makes tensors that we cannot mark."""
    was_hidden, _thread.is_hidden = is_gpu_hidden(), True
    try:
        yield
    finally:
        _thread.is_hidden = was_hidden


def is_gpu_hidden() -> bool:
    return getattr(_thread, "is_hidden", False)


class FakeCudaMode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__":
            return _get_property(func, args)
        if (handler := _HANDLERS.get(name)) is not None and not hasattr(func, "_schema"):
            return handler(func, args, kwargs)
        if kwargs.get("device") is not None or "pin_memory" in kwargs or func in _device_constructors():
            return _create(func, name, args, kwargs)
        return _compute(func, name, args, kwargs)


def _shows_gpu(tensor: Any) -> bool:
    return is_on_gpu(tensor) and not is_gpu_hidden()


def _get_property(getter: Any, args: Any) -> Any:
    name, value = getattr(getter.__self__, "__name__", ""), getter(*args)
    if name in _PROPERTIES:
        return _PROPERTIES[name] if _shows_gpu(args[0]) else value
    if isinstance(value, torch.Tensor) and is_on_gpu(args[0]):
        marks.mark(value)  # Autograd makes `grad` where this mode does not see it.
    return value


def _set_property(setter: Any, args: Any, kwargs: Any) -> None:
    tensor, value = args
    if (
        getattr(setter.__self__, "__name__", "") == "grad"
        and value is not None
        and is_on_gpu(tensor) != is_on_gpu(value)
    ):
        raise RuntimeError("attempting to assign a gradient to a tensor on another device")
    setter(tensor, value)


def _compute(func: Function, name: str, args: Any, kwargs: Any) -> Any:
    """Run an operation whose result is on the device of its inputs."""
    if is_gpu_hidden():
        return precision.run(func, name, args, kwargs)
    inputs = tensors_in((*args, *kwargs.values()))
    on_cpu = [tensor for tensor in inputs if not is_on_gpu(tensor)]
    has_gpu_input = len(on_cpu) < len(inputs)
    _check_generator(kwargs, has_gpu_input)
    if not has_gpu_input:
        return func(*args, **kwargs)
    if (
        name in _TAKE_LENGTHS
        and len(args) > 1
        and isinstance(args[1], torch.Tensor)
        and args[1].dtype == torch.int64
    ):
        return _compute_with_lengths(func, name, args, kwargs)
    if on_cpu:
        return precision.run(lambda *a, **k: device_check.run(func, a, k, on_cpu), name, args, kwargs)
    return _mark_all(precision.run(func, name, args, kwargs))


def _compute_with_lengths(func: Function, name: str, args: Any, kwargs: Any) -> Any:
    data, lengths, *rest = args
    if is_on_gpu(lengths):
        raise RuntimeError(f"{name} needs its lengths or indices on the cpu, but they are on cuda:0.")
    result = _compute(lambda data, *a, **k: func(data, lengths, *a, **k), "", (data, *rest), kwargs)
    return (result[0], result[1].clone()) if name.endswith("_sequence") else result


def _mark_all(result: Any) -> Any:
    for tensor in tensors_in([result]):
        marks.mark(tensor)
    return result


def _check_generator(kwargs: Any, needs_gpu: bool) -> None:
    generator = kwargs.get("generator")
    # The default generator serves both devices.
    if generator not in (None, torch.default_generator) and (type(generator) is marks.Generator) != needs_gpu:
        wanted, found = ("cuda", "cpu") if needs_gpu else ("cpu", "cuda")
        raise RuntimeError(f"Expected a '{wanted}' device type for generator but found '{found}'")


def _create(func: Function, name: str, args: Any, kwargs: Any) -> Any:
    """Run a function that takes a `device`, such as `torch.zeros`."""
    kwargs, device = dict(kwargs), kwargs.get("device")
    is_pinned = kwargs.pop("pin_memory", False)
    if device is None and func in _device_constructors():
        device = _default_device()
    if device is not None:
        on_gpu = marks.names_gpu(device)
        kwargs["device"] = CPU if on_gpu else device
    else:
        follows_input = name in _KEEP_THE_DEVICE or func not in _device_constructors()
        source = args[0] if args and follows_input else kwargs.get("out")
        on_gpu = isinstance(source, torch.Tensor) and is_on_gpu(source)
    if is_gpu_hidden():
        return func(*args, **kwargs)
    if is_pinned and on_gpu:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    _check_generator(kwargs, on_gpu)
    result = func(*args, **kwargs)
    if not isinstance(result, torch.Tensor):
        return _mark_all(result) if on_gpu else result
    if on_gpu and args and isinstance(args[0], numpy.ndarray):
        result = result.clone()  # It may share its memory with the array.
    result = marks.place(result, on_gpu, tensors_in((*args, *kwargs.values())))
    return marks.mark(result, marks.PINNED) if is_pinned else result


def _default_device() -> Any:
    """Return the device of `torch.set_default_device` or `with torch.device(…)`. Each is a lower mode."""
    modes = torch_internals.function_modes()
    return next((mode.device for mode in modes if isinstance(mode, torch.utils._device.DeviceContext)), None)


def _moved(source: Any, result: Any, on_gpu: bool) -> Any:
    return result if is_gpu_hidden() else marks.place(result, on_gpu, [source])


def _to(func: Function, args: Any, kwargs: Any) -> Any:
    """Emulate `Tensor.to` and `Tensor.type_as`."""
    tensor, *rest = args
    target = rest[0] if rest else kwargs.get("device", kwargs.get("other"))
    if isinstance(target, torch.Tensor):
        on_gpu = is_on_gpu(target)
    elif isinstance(target, int | str | marks.Device):
        if on_gpu := marks.names_gpu(target):
            rest, kwargs = ([CPU, *rest[1:]], kwargs) if rest else (rest, kwargs | {"device": CPU})
    elif kwargs.get("device") is not None:
        return func(*args, **kwargs)  # torch refuses these arguments.
    else:
        on_gpu = is_on_gpu(tensor)
    return _moved(tensor, func(tensor, *rest, **kwargs), on_gpu)


def _cuda(func: Function, args: Any, kwargs: Any) -> Any:
    device = args[1] if len(args) > 1 else kwargs.get("device")
    if device is not None and not marks.names_gpu(device):
        raise RuntimeError("Invalid device, must be cuda device")
    layout = kwargs.get("memory_format", torch.preserve_format)
    return _moved(args[0], args[0].to(CPU, memory_format=layout), True)


def _cpu(func: Function, args: Any, kwargs: Any) -> Any:
    return _moved(args[0], func(*args, **kwargs), False)


def _type(func: Function, args: Any, kwargs: Any) -> Any:
    """Emulate `Tensor.type`, whose older names, such as "torch.cuda.FloatTensor", include the device."""
    tensor, kind = args[0], args[1] if len(args) > 1 else kwargs.get("dtype")
    if kind is None:
        return func(tensor).replace("torch.", "torch.cuda.") if _shows_gpu(tensor) else func(tensor)
    if isinstance(kind, torch.dtype):
        return _moved(tensor, func(tensor, kind), is_on_gpu(tensor))
    name = kind if isinstance(kind, str) else f"torch.{kind.__name__.removeprefix('torch.')}"
    return _moved(tensor, func(tensor, name.replace(".cuda", "")), ".cuda" in name)


def _numpy(func: Function, args: Any, kwargs: Any) -> Any:
    if _shows_gpu(args[0]) and not kwargs.get("force"):
        raise TypeError(
            "can't convert cuda:0 device type tensor to numpy. "
            "Use Tensor.cpu() to copy the tensor to host memory first."
        )
    return func(*args, **kwargs)


def _pin_memory(func: Function, args: Any, kwargs: Any) -> Any:
    if is_on_gpu(tensor := args[0]):
        raise RuntimeError("cannot pin a tensor on cuda:0: only dense CPU tensors can be pinned")
    return tensor if _is_pinned(func, args, kwargs) else marks.mark(tensor.clone(), marks.PINNED)


def _is_pinned(func: Function, args: Any, kwargs: Any) -> bool:
    return hasattr(marks.storage_of(args[0]), marks.PINNED)


def _repr(func: Function, args: Any, kwargs: Any) -> Any:
    text = func(*args, **kwargs)
    return f"{text[:-1]}, device='cuda:0')" if _shows_gpu(args[0]) and text.endswith(")") else text


def _with_named_device(func: Function, args: Any, kwargs: Any) -> Any:
    """Parse a device. A bare index means the GPU, which a CPU build of torch does not know."""
    if args and type(args[0]) is int:
        args = (f"cuda:{args[0]}", *args[1:])
    if type(kwargs.get("device")) is int:
        kwargs = kwargs | {"device": f"cuda:{kwargs['device']}"}
    return func(*args, **kwargs)


def _parse_to(func: Function, args: Any, kwargs: Any) -> Any:
    """Parse the arguments of `Module.to`, which may name a tensor for its device."""
    device, *rest = _with_named_device(func, args, kwargs)
    return CUDA if args and isinstance(args[0], torch.Tensor) and is_on_gpu(args[0]) else device, *rest


def _unchecked(func: Function, args: Any, kwargs: Any) -> Any:
    return func(*args, **kwargs)


def run_backward(engine: Function, *args: Any, **kwargs: Any) -> Any:
    """Run autograd's engine. It may call the app's code again, as it does for a checkpoint."""
    with FakeCudaMode(), hiding_the_gpu():
        return engine(*args, **kwargs)


def run_script(call: Function, *args: Any, **kwargs: Any) -> Any:
    """Run TorchScript, whose operations no torch mode sees. Its results follow its inputs."""
    result = call(*args, **kwargs)
    with torch._C.DisableTorchFunction():
        inputs = tensors_in((*args, *kwargs.values()))
        if marks.any_on_gpu(inputs):
            move = partial(marks.place, on_gpu=True, sources=inputs)
            return torch.utils._pytree.tree_map_only(torch.Tensor, move, result)
    return result


_HANDLERS: dict[str, Handler] = {
    "to": _to,
    "type_as": _to,
    "cuda": _cuda,
    "cpu": _cpu,
    "type": _type,
    "numpy": _numpy,
    "__array__": _numpy,
    "pin_memory": _pin_memory,
    "is_pinned": _is_pinned,
    "record_stream": lambda func, args, kwargs: None,
    "get_device": lambda func, args, kwargs: 0 if _shows_gpu(args[0]) else -1,
    "__repr__": _repr,
    "device": _with_named_device,
    "_parse_to": _parse_to,
    "new_tensor": lambda func, args, kwargs: _create(func, "new_tensor", args, kwargs),
    "__set__": _set_property,
    "backward": _unchecked,
}
"""The functions that the general rules do not cover, by name."""
