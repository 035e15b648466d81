"""Says which device a tensor or a random generator is on, and moves tensors between the devices."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from ...compat.torch_arguments import tensors_in
from .. import notices

Device = torch.device
"""torch's own class. In the web server's process, the `spaces` client replaces `torch.device`."""
CUDA = Device("cuda", 0)
CPU = Device("cpu")

ON_GPU = "_zerogpu"
"""The attribute that marks a storage as being on the GPU. The `spaces` client gives it the same meaning."""
PINNED = "_is_pinned"

_RealGenerator: Any = torch.Generator
_functorch = torch._C._functorch


def names_gpu(device: object) -> bool:
    """Return whether a `device` argument means the GPU. ZeroGPU has one, so any other index is an error."""
    if not isinstance(device, int | str | Device):
        return False
    parsed = Device("cuda", device) if isinstance(device, int) else Device(device)
    if parsed.type == "cuda" and parsed.index:
        raise RuntimeError(f"CUDA error: invalid device ordinal. ZeroGPU has only cuda:0, and no {parsed}.")
    return bool(parsed.type == "cuda")


def storage_of(tensor: Any) -> Any:
    """Return the object that carries a tensor's marks. Views share it."""
    try:
        return tensor.untyped_storage()
    except RuntimeError:
        if _functorch.is_functorch_wrapped_tensor(tensor):
            return storage_of(_functorch.get_unwrapped(tensor))
        return tensor  # A sparse tensor has no storage.


def is_on_gpu(tensor: Any) -> bool:
    return hasattr(storage_of(tensor), ON_GPU)


def any_on_gpu(values: Iterable[object]) -> bool:
    return any(map(is_on_gpu, tensors_in(values)))


def mark(tensor: Any, name: str = ON_GPU) -> Any:
    if not tensor.is_meta:
        setattr(storage_of(tensor), name, True)
    return tensor


def place(tensor: Any, on_gpu: bool, sources: Iterable[Any]) -> Any:
    """Return the tensor on the GPU or the CPU. It is copied if it shares memory with one of `sources`."""
    if is_on_gpu(tensor) == on_gpu:
        return tensor
    if any(storage_of(source) is storage_of(tensor) for source in sources):
        tensor = tensor.clone()
    return mark(tensor) if on_gpu else tensor


class _GeneratorType(type(_RealGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _RealGenerator)


class Generator(_RealGenerator, metaclass=_GeneratorType):  # type: ignore[misc]
    """Replaces `torch.Generator`. Its own instances are the GPU's generators, and draw on the CPU."""

    device = Device("cuda")

    def __new__(cls, device: object = "cpu") -> Any:
        if not names_gpu(device):
            return _RealGenerator(device)
        if not torch.cuda.is_initialized():
            notices.warn(
                f"{notices.app_line()} makes a CUDA generator outside a decorated function. On a Space that "
                "can start CUDA in the web server's process, and then no worker can. Make it in the function."
            )
        return super().__new__(cls, "cpu")

    def __reduce__(self) -> tuple[Any, ...]:
        return Generator, ("cuda",), super().__reduce__()[2]
