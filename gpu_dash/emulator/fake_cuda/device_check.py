"""Refuses an operation that mixes tensors on the GPU and on the CPU, where torch would.

torch checks devices in each of its low-level (ATen) operators. The rule is that all tensors are on one
device, except that a CPU tensor with no dimensions may stand for a number. A call with mixed inputs is
followed down to those operators, so a tensor that gives only a shape, a size or a dtype is not counted.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ...compat.torch_arguments import tensors_in
from . import marks

_MIXED = "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!"
_GPU_INDEX = "indices should be either on cpu or on the same device as the indexed tensor (cpu)"

_ON_EITHER_DEVICE: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("copy", "copy_", "_foreach_copy_"), ("src",)),
    **dict.fromkeys(("select_scatter", "slice_scatter", "diagonal_scatter", "as_strided_scatter"), ("src",)),
    **dict.fromkeys(("_foreach_addcmul_", "_foreach_addcdiv_"), ("scalars",)),
    **dict.fromkeys(("index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index"), ("indices",)),
    "resize_as_": ("the_template",),
    "is_same_size": ("other",),
    "is_set_to": ("tensor",),
    "_ctc_loss": ("targets", "input_lengths", "target_lengths"),
}
"""The arguments of each operator that may be on either device."""

_NO_CPU_NUMBERS = {"cat", "stack", "index_select", "gather", "embedding", "equal", "take"}
"""The operators that do not take a CPU tensor with no dimensions for a number."""

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def run(func: Callable[..., Any], args: Any, kwargs: Any, on_cpu: list[Any]) -> Any:
    """Call a torch function, some of whose inputs are `on_cpu`, and mark what it computes on the GPU."""
    if func is torch.meshgrid:  # It makes only views, and has a check of its own.
        raise RuntimeError(_MIXED)
    with _DeviceCheck(on_cpu):
        return func(*args, **kwargs)


class _DeviceCheck(TorchDispatchMode):  # type: ignore[misc]
    """Checks each operator that one torch function runs.

    A tensor that the function makes from nothing, such as a mask of ones, counts as being on either device,
    because the function would have made it on the device that it needs.
    """

    def __init__(self, on_cpu: list[Any]) -> None:
        super().__init__()
        self._cpu_storages = {id(storage): storage for storage in map(marks.storage_of, on_cpu)}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first check imports torch's compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE):
            with self:  # In inference mode, torch hands over an operator that is made of others whole.
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        name, schema = func.overloadpacket.__name__, func._schema.arguments
        named = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
        if name == "index" and self._is_on_cpu(args[0]) and marks.any_on_gpu(args[1]):
            raise RuntimeError(_GPU_INDEX)
        inputs = tensors_in(v for key, v in named.items() if key not in _ON_EITHER_DEVICE.get(name, ()))
        is_on_gpu, on_cpu = marks.any_on_gpu(inputs), list(filter(self._is_on_cpu, inputs))
        if is_on_gpu and on_cpu and func.namespace == "aten":
            written = [named.get(arg.name) for arg in schema if arg.alias_info and arg.alias_info.is_write]
            is_written = any(map(self._is_on_cpu, tensors_in(written)))
            if is_written or name in _NO_CPU_NUMBERS or any(tensor.dim() for tensor in on_cpu):
                raise RuntimeError(_MIXED)
        result = func(*args, **kwargs)
        if is_on_gpu or on_cpu:
            self._note_device(result, is_on_gpu)
        return result

    def _note_device(self, result: Any, is_on_gpu: bool) -> None:
        for tensor in tensors_in([result]):
            if is_on_gpu and not self._is_on_cpu(tensor):
                marks.mark(tensor)
            elif not marks.is_on_gpu(tensor):
                storage = marks.storage_of(tensor)
                self._cpu_storages[id(storage)] = storage

    def _is_on_cpu(self, tensor: Any) -> bool:
        return id(marks.storage_of(tensor)) in self._cpu_storages
