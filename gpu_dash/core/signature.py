"""A user's function as we call it: with its `gpu_context` filled in, which callers never see."""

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
    def __init__(self, target: Callable[..., Any]) -> None:
        self.target = target
        inner = _behind_partials(target)
        code = inner if inspect.isroutine(inner) else type(inner).__call__
        self.is_async = inspect.iscoroutinefunction(code) or inspect.isasyncgenfunction(code)
        self.streams = inspect.isgeneratorfunction(code) or inspect.isasyncgenfunction(code)
        try:
            self._signature: inspect.Signature | None = inspect.signature(target)
        except ValueError:  # Some built-ins have none.
            self._signature = None
        parameters = [] if self._signature is None else list(self._signature.parameters.values())
        self._visible = [p for p in parameters if p.name != PARAMETER]
        self._defaults = {p.name: None if p.default is p.empty else p.default for p in self._visible}
        self._context = next((p for p in parameters if p.name == PARAMETER), None)
        self._position = parameters.index(self._context) if self._context else 0

    @property
    def name(self) -> str:
        target = _behind_partials(self.target)
        return str(getattr(target, "__qualname__", type(target).__qualname__))

    def bind(self, args: Args, kwargs: Kwargs, context: GPUContext | None) -> Callable[[], Any]:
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
        """Each argument under the name that its author knows it by."""
        names = [p.name for p in self._visible if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        names += [f"number {position + 1}" for position in range(len(names), len(args))]
        return dict(zip(names, args, strict=False)) | kwargs

    def could_share_arguments(self, other: UserFunction) -> bool:
        """False only if their numbers of parameters rule it out."""
        (least, most), (others_least, others_most) = self._counts(), other._counts()
        return least <= others_most and others_least <= most

    def _counts(self) -> tuple[int, float]:
        named = [p for p in self._visible if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        is_open = self._signature is None or len(named) < len(self._visible)
        return sum(p.default is p.empty for p in named), math.inf if is_open else len(named)

    def by_parameter(self, args: Args, kwargs: Kwargs) -> Kwargs:
        """With the defaults. Keywords that it does not declare could be a visitor's, so they name nothing."""
        known = {key: value for key, value in kwargs.items() if key in self._defaults}
        others = {key: kwargs[key] for key in sorted(kwargs) if key not in known and key != PARAMETER}
        return self._defaults | self.name_arguments(args, known) | ({"kwargs": others} if others else {})

    def disguise(self, wrapper: Callable[..., Any]) -> None:
        """Give `wrapper` the name, signature and hints from which Gradio builds its API."""
        target = self.target
        functools.update_wrapper(wrapper, target, updated=("__dict__",) if inspect.isroutine(target) else ())
        if not hasattr(target, "__name__"):
            # The API name that it has under spaces.GPU, which differs by platform.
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
        try:  # A callable object has no globals of its own, in which Gradio could resolve them.
            return typing.get_type_hints(types.SimpleNamespace(__annotations__=hints, __wrapped__=source))
        except Exception:
            return {}


def _behind_partials(target: Callable[..., Any]) -> Callable[..., Any]:
    while isinstance(target, functools.partial):
        target = target.func
    return target
