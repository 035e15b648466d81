"""Inspects the user's function, and fills in its `gpu_context` parameter, which callers never see."""

from __future__ import annotations

import functools
import inspect
import math
import types
import typing
from collections.abc import Callable
from typing import Any

from . import environment
from .context import GPUContext

PARAMETER = "gpu_context"

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class UserFunction:
    """The user's callable, with its signature and its kind: plain or async, streaming or not."""

    def __init__(self, target: Callable[..., Any]) -> None:
        self.target = target
        inner = unwrap_partials(target)
        code = inner if inspect.isroutine(inner) else type(inner).__call__
        self.is_async = inspect.iscoroutinefunction(code) or inspect.isasyncgenfunction(code)
        self.streams = inspect.isgeneratorfunction(code) or inspect.isasyncgenfunction(code)
        try:
            self._signature: inspect.Signature | None = inspect.signature(target)
        except ValueError:  # Some built-ins have no signature.
            self._signature = None
        parameters = [] if self._signature is None else list(self._signature.parameters.values())
        self._visible = [p for p in parameters if p.name != PARAMETER]
        self._positional = [
            p.name for p in self._visible if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
        self._defaults = {p.name: None if p.default is p.empty else p.default for p in self._visible}
        self._context = next((p for p in parameters if p.name == PARAMETER), None)
        self._position = parameters.index(self._context) if self._context else 0

    @property
    def name(self) -> str:
        target = unwrap_partials(self.target)
        return str(getattr(target, "__qualname__", type(target).__qualname__))

    def bind(self, args: Args, kwargs: Kwargs, context: GPUContext | None) -> Callable[[], Any]:
        """Return the function with these arguments bound, and with `context` if it takes `gpu_context`."""
        parameter, at = self._context, self._position
        if parameter is not None:
            kwargs = {key: value for key, value in kwargs.items() if key != PARAMETER}
            if parameter.kind is parameter.POSITIONAL_ONLY:
                args += tuple(p.default for p in self._visible[len(args) : at] if p.default is not p.empty)
            if parameter.kind is parameter.KEYWORD_ONLY or len(args) < at:
                kwargs[PARAMETER] = context
            else:
                args = (*args[:at], context, *args[at:])
        return functools.partial(self.target, *args, **kwargs)

    def name_arguments(self, args: Args, kwargs: Kwargs) -> Kwargs:
        """Return the arguments by parameter name. Extra positional arguments are named like "number 3"."""
        if len(args) > len(names := self._positional):
            names = names + [f"number {position + 1}" for position in range(len(names), len(args))]
        return dict(zip(names, args, strict=False)) | kwargs

    def accepts_same_argument_count(self, other: UserFunction) -> bool:
        """Return whether there is a number of arguments that both functions accept."""
        least, most = self._argument_count_range()
        others_least, others_most = other._argument_count_range()
        return least <= others_most and others_least <= most

    def _argument_count_range(self) -> tuple[int, float]:
        """Return the smallest and the largest number of arguments that the function accepts."""
        named = [p for p in self._visible if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        is_variadic = self._signature is None or len(named) < len(self._visible)
        return sum(p.default is p.empty for p in named), math.inf if is_variadic else len(named)

    def arguments_with_defaults(self, args: Args, kwargs: Kwargs) -> Kwargs:
        """Return the value of every parameter by name, including defaults.

        Undeclared keywords are grouped under "kwargs", because a visitor may have chosen their names, which
        must not become the names of stored features.
        """
        if not kwargs:
            return self._defaults | self.name_arguments(args, kwargs)
        known = {key: value for key, value in kwargs.items() if key in self._defaults}
        others = {key: kwargs[key] for key in sorted(kwargs) if key not in known and key != PARAMETER}
        return self._defaults | self.name_arguments(args, known) | ({"kwargs": others} if others else {})

    def copy_metadata_to(self, wrapper: Callable[..., Any]) -> None:
        """Give `wrapper` the name, signature and hints from which Gradio builds its API."""
        target = self.target
        functools.update_wrapper(wrapper, target, updated=("__dict__",) if inspect.isroutine(target) else ())
        if type(vars(wrapper).get("cache")).__module__.startswith("gradio."):
            # With this attribute of `gr.cache`, Gradio would look for a hit with a trial call, which fails.
            del vars(wrapper)["cache"]
        if not hasattr(target, "__name__"):
            # Use the API name that the callable would get with spaces.GPU. That name depends on the platform.
            name = "gradio_handler" if environment.is_zerogpu() else type(target).__name__
            wrapper.__name__ = wrapper.__qualname__ = name
        wrapper.__annotations__ = self._hints()
        if self._signature is not None:
            vars(wrapper)["__signature__"] = self._signature.replace(parameters=self._visible)

    def _hints(self) -> dict[str, Any]:
        target = self.target
        source = target if inspect.isroutine(target) else type(target).__call__
        hints = {k: hint for k, hint in getattr(source, "__annotations__", {}).items() if k != PARAMETER}
        if source is target:
            return hints
        try:  # Resolve the type hints here. Gradio cannot, because a callable object has no `__globals__`.
            return typing.get_type_hints(types.SimpleNamespace(__annotations__=hints, __wrapped__=source))
        except Exception:
            return {}


def unwrap_partials(target: Callable[..., Any]) -> Callable[..., Any]:
    while isinstance(target, functools.partial):
        target = target.func
    return target
