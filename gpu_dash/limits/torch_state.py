"""torch's grad, inference and autocast modes are thread-local, so they are carried to a call's thread."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NamedTuple

_DEVICES = ("cpu", "cuda")


class Modes(NamedTuple):
    grad: bool
    inference: bool
    autocast: list[tuple[str, Any]]


def capture() -> Modes | None:
    torch: Any = sys.modules.get("torch")
    if not hasattr(torch, "get_autocast_dtype"):  # Absent, still being imported, or older than 2.4.
        return None
    autocast = [(d, torch.get_autocast_dtype(d)) for d in _DEVICES if torch.is_autocast_enabled(d)]
    return Modes(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast)


def enter(modes: Modes | None) -> AbstractContextManager[object]:
    if modes is None:
        return nullcontext()
    torch = sys.modules["torch"]
    if not modes.inference and not modes.autocast:
        if torch.is_grad_enabled() != modes.grad:  # Each call sets it, so it needs no undoing.
            torch.set_grad_enabled(modes.grad)
        return nullcontext()
    stack = ExitStack()
    if modes.inference:
        stack.enter_context(torch.inference_mode())
    stack.enter_context(torch.set_grad_enabled(modes.grad))
    for device, dtype in modes.autocast:
        stack.enter_context(torch.autocast(device, dtype=dtype))
    return stack


def restore(modes: Modes | None) -> None:
    """Put back the grad and autocast modes of a thread that was interrupted, and that we cannot retire."""
    if modes is not None:
        torch, dtypes = sys.modules["torch"], dict(modes.autocast)
        torch.set_grad_enabled(modes.grad)
        for device in _DEVICES:
            torch.set_autocast_enabled(device, device in dtypes)
            if device in dtypes:
                torch.set_autocast_dtype(device, dtypes[device])
