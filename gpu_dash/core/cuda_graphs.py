"""Implements `gpu_context.graphed`: captures one CUDA graph for each shape of a function's arguments."""

from __future__ import annotations

import copy
import itertools
import logging
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from . import failures

_MAX_GRAPHS = 8
"""The most graphs that are kept for one function. Each graph holds on to its working memory."""
_WARM_UPS = 3
_SCALAR_TYPES = (bool, int, float, str, type(None))

log = logging.getLogger("gpu_dash")

_graphs: weakref.WeakKeyDictionary[object, tuple[list[int], dict[object, _Graph | None]]] = (
    weakref.WeakKeyDictionary()
)
_capturing = threading.Lock()
"""torch allows one capture at a time."""
_thread = threading.local()


class _Graph:
    """One captured CUDA graph, with the fixed input and output tensors that it uses."""

    def __init__(self, function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> None:
        self._inputs = [
            value.clone() if torch.is_tensor(value) else value for value in (*args, *kwargs.values())
        ]
        self._in_use = threading.Lock()
        args, kwargs = self._inputs[: len(args)], dict(zip(kwargs, self._inputs[len(args) :], strict=True))
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        # The outer `with` restores the thread's CUDA stream. `torch.cuda.graph` does not restore it when a
        # capture fails.
        with torch.cuda.stream(side):
            for _ in range(_WARM_UPS):
                function(*args, **kwargs)
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=side, capture_error_mode="thread_local"):
                self._output = function(*args, **kwargs)
        torch.cuda.current_stream().wait_stream(side)

    def replay(self, values: list[Any]) -> Any:
        with self._in_use:
            for graph_input, value in zip(self._inputs, values, strict=True):
                if torch.is_tensor(graph_input):
                    graph_input.copy_(value)
            self._graph.replay()
            return copy.deepcopy(self._output)  # The next replay overwrites the output.


def with_graph_replay(
    function: Callable[..., Any], device: str, runs_alone: Callable[[], bool] = lambda: True
) -> Callable[..., Any]:
    """Wrap `function` so that it replays a CUDA graph. A graph is captured only while `runs_alone()`."""

    def replay(*args: Any, **kwargs: Any) -> Any:
        values = [*args, *kwargs.values()]
        shapes = tuple(_shape_of(value, device) for value in values)
        if torch.is_grad_enabled() or None in shapes or getattr(_thread, "is_capturing", False):
            return function(*args, **kwargs)
        casts = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
        matmul = torch.backends.cuda.matmul
        tf32 = matmul.fp32_precision if hasattr(matmul, "fp32_precision") else matmul.allow_tf32
        modes = casts, tf32, torch.is_inference_mode_enabled(), getattr(_owner(function), "training", None)
        key = getattr(function, "__func__", None), device, shapes, tuple(kwargs), modes
        with torch.cuda.device(device):
            graph = _graph_for(function, key, [*args], kwargs, runs_alone())
            return function(*args, **kwargs) if graph is None else graph.replay(values)

    return replay


def _shape_of(value: Any, device: str) -> object:
    """Return the part of a graph's cache key for one argument, or `None` if it cannot be a graph input."""
    if torch.is_tensor(value):
        return (value.shape, value.dtype) if value.device == torch.device(device) else None
    return (type(value), value) if isinstance(value, _SCALAR_TYPES) else None


def _owner(function: Callable[..., Any]) -> Any:
    """Return the object under which a function's graphs are cached.

    For a method, this is the method's instance, because a bound method is a new object at each lookup.
    """
    return getattr(function, "__self__", function) if hasattr(function, "__func__") else function


def _weight_addresses(owner: Any) -> list[int]:
    """Return the addresses of a module's weights. A graph is valid only until those addresses change."""
    if not isinstance(owner, torch.nn.Module):
        return []
    return [tensor.data_ptr() for tensor in itertools.chain(owner.parameters(), owner.buffers())]


def _graph_for(
    function: Callable[..., Any], key: object, args: list[Any], kwargs: dict[str, Any], may_capture: bool
) -> _Graph | None:
    """Return the cached graph for `key`, or capture one. `None` means that the function runs as usual."""
    owner = _owner(function)
    try:
        addresses, known = _graphs.get(owner, (None, {}))
    except TypeError:  # The owner cannot be a key of a weak dictionary.
        return None
    if addresses != (current_addresses := _weight_addresses(owner)):
        _graphs[owner] = current_addresses, (known := {})
    # During a capture, some releases of torch raise if another thread draws random numbers. That is why
    # `may_capture` is false while another call is running.
    if key in known or len(known) >= _MAX_GRAPHS or not may_capture:
        return known.get(key)
    # Turn off autocast's cache, whose tensors would be freed while the graph still uses them.
    dtype, is_on = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
    with _capturing, torch.autocast("cuda", dtype, is_on, cache_enabled=False):
        try:
            _thread.is_capturing = True
            known[key] = known.get(key) or _Graph(function, args, kwargs)
        except RuntimeError as error:
            if failures.is_out_of_memory(error):
                raise
            known[key] = None
            name = getattr(function, "__qualname__", type(function).__name__)
            log.warning("%s cannot be captured as a CUDA graph, so it runs as usual: %s", name, error)
        finally:
            _thread.is_capturing = False
    return known[key]
