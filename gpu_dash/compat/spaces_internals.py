"""Reads the state and settings of `spaces`, the ZeroGPU client, through its private names.

A test fails when one of these names moves. At run time, a name that is missing, has changed or raises turns
off only the feature that needs it, with a warning.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging
import sys
import threading
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

from ..core import environment
from . import torch_internals
from .private_names import optional, private_name


def load() -> None:
    importlib.import_module("spaces")


def gpu(function: Callable[..., Any], duration: Callable[..., int | None], size: str | None) -> Any:
    """Return `function` decorated with `spaces.GPU`."""
    import spaces

    # Older releases take no size.
    decorated = spaces.GPU(function, duration=duration, **({} if size is None else {"size": size}))
    cache = private_name("spaces.zero.decorator", "decorated_cache", "freeing per-request functions")
    if cache is not None:
        with optional("freeing per-request functions"):
            # The cache would keep every function alive. At launch, the client checks only that the cache is
            # not empty, so one dummy entry is enough.
            cache[load] = load
            cache.pop(function, None)
            cache.pop(decorated, None)
    return decorated


def in_worker() -> bool:
    """Return whether this process is a `spaces.GPU` worker, which already holds a GPU."""
    return private_name("spaces.zero.wrappers", "forked", "calls nested in spaces.GPU") is True


def cuda_placeholders() -> Any:
    """Return a mapping from each placeholder tensor on `cuda` to its real values.

    A placeholder is the empty tensor that `spaces` returns for `.to("cuda")` outside a worker. The values
    become `None` at launch, when the client packs them to disk.
    """
    if sys.modules.get("torch") is None:
        return {}
    placeholders = private_name(
        "spaces.zero.torch.patching", "cuda_aliases", "special handling of weights on cuda"
    )
    return placeholders if isinstance(placeholders, Mapping) else {}


def torch_modes() -> list[Any]:
    """Return the client's torch modes, in which `.to("cuda")` returns a placeholder tensor."""
    if sys.modules.get("torch") is None:
        return []
    feature = "results that move to cuda as they are unpickled"
    modes = [
        private_name("spaces.zero.torch.patching", "function_mode", feature),
        private_name("spaces.zero.torch.patching", "dispatch_mode", feature),
    ]
    return [mode for mode in modes if mode is not None]


def in_torch_modes() -> bool:
    """Return whether the client's torch modes are active on this thread.

    They are always active on the thread that imported `spaces`.
    """
    with contextlib.suppress(Exception):
        stack = torch_internals.function_modes()
        return bool(stack) and any(mode in stack for mode in torch_modes())
    return "torch" in sys.modules and threading.current_thread() is threading.main_thread()


def exempt_from_auto_wrap(function: Callable[..., Any]) -> None:
    """Keep Gradio from wrapping `function` in `spaces.GPU` again when SPACES_GRADIO_AUTO_WRAP is set."""
    if environment.is_zerogpu() and private_name("spaces.gradio", "gradio_auto_wrap_enabled", "auto-wrap"):
        _warn_about_auto_wrap()
        cache = private_name("spaces.zero.decorator", "decorated_cache", "exemption from auto-wrap")
        if cache is not None:
            with optional("exemption from auto-wrap"):
                cache[function] = function


@functools.cache
def _warn_about_auto_wrap() -> None:
    logging.getLogger("gpu_dash").warning(
        "SPACES_GRADIO_AUTO_WRAP gives every plain handler a GPU. Decorated functions that such a handler "
        "calls run inside its worker, with no limits and no record. Remove the variable to change that."
    )


def default_size() -> str | None:
    default = private_name("spaces.zero", "default_gpu_size", "the default size in records")
    if default is not None:
        with optional("the default size in records"):
            size = default() or "large"
            return size if isinstance(size, str) else None
    return None


def requested_seconds(duration_s: int | None, size: str | None) -> int | None:
    """Return the seconds that the client really requests, after it applies its default and scale factor."""
    with contextlib.suppress(Exception):  # `get_duration_seconds` is new in spaces 0.51.
        scale = sys.modules["spaces.zero.client"].get_duration_seconds
        return round(float(scale(None if duration_s is None else timedelta(seconds=duration_s), size)))
    return _requested_by_config(duration_s, size)


def _requested_by_config(duration_s: int | None, size: str | None) -> int | None:
    """Compute the requested seconds from the client's config, as `schedule` does in spaces 0.50."""
    feature = "the length of reservations"
    config = private_name("spaces.zero.config", "get_config", feature)
    if duration_s is None:
        duration_s = private_name("spaces.zero.client", "DEFAULT_SCHEDULE_DURATION", feature)
    if config is not None and duration_s is not None:
        with optional(feature):
            factor = 1 if (size or default_size()) == "xlarge" else config()["duration_factor"]
            return round(timedelta(seconds=duration_s).seconds * float(factor))
    return None


def duration_scale(size: str | None) -> float | None:
    """Return the factor by which the client multiplies a `duration`, if it is known."""
    seconds = requested_seconds(10_000, size)
    return seconds / 10_000 if seconds else None


def gpu_model() -> str:
    """Return the model name of ZeroGPU's current GPU, or "" if it is unknown."""
    config = private_name("spaces.zero.config", "get_config", "relearning durations on a new GPU model")
    if config is not None:
        with optional("relearning durations on a new GPU model"):
            return str(config().get("model"))
    return ""
