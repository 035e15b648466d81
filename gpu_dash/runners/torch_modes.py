"""torch's grad, inference and autocast modes are thread-local, so they are carried to a call's thread."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NamedTuple


class Modes(NamedTuple):
    grad: bool
    inference: bool
    autocast: list[tuple[str, Any]]


def capture() -> Modes | None:
    torch: Any = sys.modules.get("torch")
    if not hasattr(torch, "get_autocast_dtype"):  # Absent, still being imported, or older than 2.4.
        return None
    autocast = [(d, torch.get_autocast_dtype(d)) for d in ("cpu", "cuda") if torch.is_autocast_enabled(d)]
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
