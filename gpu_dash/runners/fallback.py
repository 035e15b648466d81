"""Runs the user's `fallback` function on the CPU, under the same limits, when no GPU is available."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Generator
from contextlib import nullcontext
from functools import partial
from typing import Any

from ..compat import gradio_internals
from ..core import call_ids, environment
from ..core.call import CallResult
from ..core.context import GPUContext
from ..core.records import Outcome
from ..core.signature import UserFunction
from ..errors import SettingsError
from ..limits import torch_state
from . import zerogpu_weights
from .base import Job
from .thread import ThreadRunner
from .workers import async_bridge

REASONS: dict[Outcome | None, str] = {
    "quota_exceeded": "There is not enough GPU quota left",
    "no_gpu": "No GPU is free",
    "busy": "The app is busy",
    "platform_error": "ZeroGPU could not start this request",
}
"""The outcomes that make the `fallback` function run, with the reason that the visitor is shown for each."""

log = logging.getLogger("gpu_dash")


class FallbackRunner(ThreadRunner):
    """Runs a fallback on a pooled thread.

    The fallback's return value decides whether it is awaited or iterated, because a lambda does not show
    whether the function that it calls is async or a generator.
    """

    def __init__(self, fallback: UserFunction, streams: bool) -> None:
        super().__init__(fallback)
        self._streams = streams

    def _bind(self, job: Job, context: GPUContext) -> Callable[[], Any]:
        return partial(_items if self._streams else _result, super()._bind(job, context))

    def _run(self, job: Job, modes: torch_state.Modes | None) -> CallResult:
        call = job.call
        fact = f"{call.spec.name} runs its fallback on the CPU: {call.fallback_reason}."
        log.info("%s", call_ids.with_short_id(fact, call.id))
        try:
            toast = f"{REASONS[call.fallback_reason]}, so this runs on the CPU."
            gradio_internals.warn_visitor("Running on the CPU", call_ids.with_short_id(toast, call.id))
            with zerogpu_weights.forbid_use(call.spec.name) if environment.is_zerogpu() else nullcontext():
                return super()._run(job, modes)
        except Exception as error:
            return CallResult.from_error(error)


def _call_and_await(bound: Callable[[], Any]) -> Any:
    value = bound()
    return async_bridge.run(lambda: value) if inspect.isawaitable(value) else value


def _result(bound: Callable[[], Any]) -> Any:
    value = _call_and_await(bound)
    if inspect.isgenerator(value) or inspect.isasyncgen(value):
        raise SettingsError("fallback must return a result, as the function does, and not a generator.")
    return value


def _items(bound: Callable[[], Any]) -> Generator[Any, None, Any]:
    value = _call_and_await(bound)
    if inspect.isasyncgen(value):
        return (yield from async_bridge.stream(lambda: value))
    if inspect.isgenerator(value):
        return (yield from value)
    yield value
    return None
