"""torch's grad, inference and autocast modes are thread-local, so they are carried to a call's thread."""

from __future__ import annotations

import contextlib
import importlib
import sys
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NamedTuple

from ..core import environment
from ..core.call_state import CallSpec, Tuning
from ..devices import cuda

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


_NOTHING = contextlib.nullcontext()

_applied: bool | None = None
_apps_own: tuple[str, bool] = "highest", True


def prepare(tuning: Tuning | None) -> None:
    """A function that imports torch itself would otherwise have its first call untuned."""
    if tuning is not None and (tuning.mixed_precision or tuning.tensor_cores is not None):
        with contextlib.suppress(ImportError):
            importlib.import_module("torch")


def autocast(spec: CallSpec) -> AbstractContextManager[object]:
    torch: Any = sys.modules.get("torch")
    if not (spec.tuning and spec.tuning.mixed_precision and hasattr(torch, "autocast")):
        return _NOTHING
    if spec.device == "cpu" or environment.has_fake_gpu():
        kind, dtype = "cpu", "bfloat16"  # A CPU has few kernels for float16.
    elif spec.tuning.mixed_precision is True:
        is_recent = torch.cuda.get_device_capability(cuda.index_of(spec.device))[0] >= 8
        kind, dtype = "cuda", "bfloat16" if is_recent else "float16"
    else:
        kind, dtype = "cuda", str(spec.tuning.mixed_precision)
    # Its cache would go on using a weight's old value after the function had changed it.
    casting: AbstractContextManager[object] = torch.autocast(kind, getattr(torch, dtype), cache_enabled=False)
    return casting


def set_tensor_cores(wanted: bool | None) -> None:
    """TF32 is the whole process's, so it stays between calls. `None` puts back what the app had."""
    global _applied, _apps_own
    if (wanted is None and _applied is None) or not hasattr(torch := sys.modules.get("torch"), "backends"):
        return
    if _applied is None:
        _apps_own = _read_tensor_cores(torch)
    # Not `allow_tf32` of matmul, after which torch can refuse to say what the precision is.
    matmul, convolutions = _apps_own if wanted is None else ("high" if wanted else "highest", wanted)
    sys.modules["torch"].set_float32_matmul_precision(matmul)
    cudnn = sys.modules["torch"].backends.cudnn
    cudnn.allow_tf32 = convolutions
    if not convolutions and hasattr(cudnn, "conv"):  # Or they would inherit TF32 from the newer flags.
        cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
    _applied = wanted


def _read_tensor_cores(torch: Any) -> tuple[str, bool]:
    backends = torch.backends
    try:
        return torch.get_float32_matmul_precision(), backends.cudnn.allow_tf32
    except RuntimeError:  # The app has used the newer flags, after which only those can be read.
        matmul = "high" if backends.cuda.matmul.fp32_precision == "tf32" else "highest"
        return matmul, backends.cudnn.conv.fp32_precision == "tf32"
