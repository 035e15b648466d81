"""Sets torch's state for a call: the caller's modes, and the precision settings.

The grad, inference and autocast modes are thread-local, so they are captured on the caller's thread and
entered on the call's thread.

The precision settings are `mixed_precision` and `tensor_cores`. While they are unset, gpu_dash does not
change torch's precision.
"""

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
_NO_AUTOCAST = nullcontext()

_applied_tensor_cores: bool | None = None
"""The value of `tensor_cores` that is applied now, or `None` while the app's own TF32 flags apply."""
_app_tf32_flags: tuple[str, bool] = "highest", True
"""The app's own matmul precision and cuDNN `allow_tf32`, saved so that they can be restored."""


class Modes(NamedTuple):
    grad: bool
    inference: bool
    autocast: list[tuple[str, Any]]


def capture_modes() -> Modes | None:
    """Return this thread's torch modes, or `None` if torch is not available."""
    torch: Any = sys.modules.get("torch")
    if not hasattr(torch, "get_autocast_dtype"):  # Absent, still being imported, or older than 2.4.
        return None
    autocast = [(d, torch.get_autocast_dtype(d)) for d in _DEVICES if torch.is_autocast_enabled(d)]
    return Modes(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast)


def enter_modes(modes: Modes | None) -> AbstractContextManager[object]:
    """Apply captured modes to this thread. Use the returned value in a `with` statement."""
    if modes is None:
        return nullcontext()
    torch = sys.modules["torch"]
    if not modes.inference and not modes.autocast:
        # Every call sets the grad mode, so there is no need to undo it.
        if torch.is_grad_enabled() != modes.grad:
            torch.set_grad_enabled(modes.grad)
        return nullcontext()
    stack = ExitStack()
    if modes.inference:
        stack.enter_context(torch.inference_mode())
    stack.enter_context(torch.set_grad_enabled(modes.grad))
    for device, dtype in modes.autocast:
        stack.enter_context(torch.autocast(device, dtype=dtype))
    return stack


def restore_modes(modes: Modes | None) -> None:
    """Restore the grad and autocast modes after an interrupt, on a thread that belongs to the app."""
    if modes is not None:
        torch, dtypes = sys.modules["torch"], dict(modes.autocast)
        torch.set_grad_enabled(modes.grad)
        for device in _DEVICES:
            torch.set_autocast_enabled(device, device in dtypes)
            if device in dtypes:
                torch.set_autocast_dtype(device, dtypes[device])


def import_torch_for_precision(tuning: Tuning | None) -> None:
    """Import torch now if a precision setting needs it.

    The settings are applied before the function starts, and only if torch is already imported. So if torch
    were first imported inside the function, the first call would run without them.
    """
    if tuning is not None and (tuning.mixed_precision or tuning.tensor_cores is not None):
        with contextlib.suppress(ImportError):
            importlib.import_module("torch")


def autocast(spec: CallSpec) -> AbstractContextManager[object]:
    """Return a context manager that applies the setting `mixed_precision`."""
    torch: Any = sys.modules.get("torch")
    if not (spec.tuning and spec.tuning.mixed_precision and hasattr(torch, "autocast")):
        return _NO_AUTOCAST
    if spec.device == "cpu" or environment.has_fake_gpu():
        kind, dtype = "cpu", "bfloat16"  # A CPU has few kernels for float16.
    elif spec.tuning.mixed_precision is True:
        is_recent = torch.cuda.get_device_capability(cuda.index_of(spec.device))[0] >= 8
        kind, dtype = "cuda", "bfloat16" if is_recent else "float16"
    else:
        kind, dtype = "cuda", str(spec.tuning.mixed_precision)
    # Autocast's cache would keep using a weight's old value after the function had changed it.
    casting: AbstractContextManager[object] = torch.autocast(kind, getattr(torch, dtype), cache_enabled=False)
    return casting


def set_tensor_cores(wanted: bool | None) -> None:
    """Turn TF32 on or off, or restore the app's own flags for `None`.

    The flags apply to the whole process, so they stay set between calls.
    """
    global _applied_tensor_cores, _app_tf32_flags
    if wanted is None and _applied_tensor_cores is None:
        return
    torch: Any = sys.modules.get("torch")
    if not hasattr(torch, "backends"):
        return
    if _applied_tensor_cores is None:
        _app_tf32_flags = _read_tf32_flags(torch)
    # Avoid matmul's `allow_tf32`: once that is set, reading the precision can raise.
    matmul, convolutions = _app_tf32_flags if wanted is None else ("high" if wanted else "highest", wanted)
    torch.set_float32_matmul_precision(matmul)
    cudnn = torch.backends.cudnn
    cudnn.allow_tf32 = convolutions
    # Without this, convolutions and RNNs would inherit TF32 from torch's newer `fp32_precision` flags.
    if not convolutions and hasattr(cudnn, "conv"):
        cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
    _applied_tensor_cores = wanted


def _read_tf32_flags(torch: Any) -> tuple[str, bool]:
    backends = torch.backends
    try:
        return torch.get_float32_matmul_precision(), backends.cudnn.allow_tf32
    except RuntimeError:
        # The app has set torch's newer `fp32_precision` flags, so reading the older flags raises.
        matmul = "high" if backends.cuda.matmul.fp32_precision == "tf32" else "highest"
        return matmul, backends.cudnn.conv.fp32_precision == "tf32"
