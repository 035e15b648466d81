"""Explains two mistakes in the web server's process: starting CUDA, and reading weights that are on cuda."""

from __future__ import annotations

import traceback
from typing import Any, NoReturn

import torch

from ...compat import spaces_internals
from ...compat.torch_arguments import tensors_in
from .. import notices, thread_modes

_READ_NO_VALUES = {
    *("__get__", "__set__", "__hash__", "__len__", "size", "numel", "nelement", "dim", "stride"),
    *("element_size", "is_floating_point", "is_complex", "is_contiguous", "requires_grad_"),
}
_CURE_BY_CALLER = {
    "rebuild_cuda_tensor": "A GPU function returned a tensor on cuda. Call .cpu() on it first.",
    "_materialize_copy": (
        "transformers moves weights to cuda on threads of its own, where `spaces` cannot follow. In place of "
        'device_map, call .to("cuda") on the model, or set HF_DEACTIVATE_ASYNC_LOAD=1.'
    ),
}
_CURE = (
    'Only a decorated function has a GPU. At import, load onto the CPU and call .to("cuda") on the main '
    "thread. Anywhere else, decorate the function that needs CUDA."
)


def check() -> None:
    refuse = torch._C._cuda_init

    def refuse_and_explain() -> NoReturn:
        callers = {frame.name for frame in traceback.extract_stack()}
        cure = next((cure for name, cure in _CURE_BY_CALLER.items() if name in callers), _CURE)
        try:
            refuse()
        except RuntimeError as error:
            place = f"CUDA was used in the web server's process, by {notices.app_line()}."
            raise RuntimeError(f"{str(error).partition('. ')[0]}. {place} {cure}") from None
        raise AssertionError

    torch._C._cuda_init = refuse_and_explain
    thread_modes.enter_on_new_threads(_PlaceholderMode)


class _PlaceholderMode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Warns when an operation reads a placeholder tensor, which the client sees only on the main thread."""

    def __init__(self) -> None:
        super().__init__()
        self._placeholders = spaces_internals.cuda_placeholders()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        reads_values = self._placeholders and getattr(func, "__name__", "") not in _READ_NO_VALUES
        if (
            reads_values
            and any(tensor in self._placeholders for tensor in tensors_in((*args, *kwargs.values())))
            and not spaces_internals.in_worker()
        ):
            notices.warn(
                f"{notices.app_line()} uses weights on cuda outside a decorated function. They exist only "
                "in a GPU worker, so here, as on a Space, they read as zeros and keep no change. Use them "
                "inside a decorated function, or keep that model on the CPU."
            )
        return func(*args, **kwargs)
