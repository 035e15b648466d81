"""Finds the arguments and results that cannot be pickled on their way to or from the GPU worker."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from ... import Finding
from ..tracing.records import GpuCall, Reach, Trace
from ..tracing.values import Collection, Function, Object, Value
from .wording import failure

_UNPICKLABLE = {
    "gradio.SelectData": "a gr.SelectData",
    "gradio.EventData": "a gr.EventData",
    "open": "an open file",
    "threading.Lock": "a lock",
    "threading.RLock": "a lock",
    "threading.Event": "a threading.Event",
    "threading.Condition": "a threading.Condition",
    "threading.Semaphore": "a semaphore",
    "queue.Queue": "a queue.Queue",
    "sqlite3.connect": "a database connection",
    "concurrent.futures.ThreadPoolExecutor": "a thread pool",
    "transformers.TextIteratorStreamer": "a TextIteratorStreamer",
}


def check(trace: Trace) -> Iterator[Finding]:
    for call in trace.gpu_calls:
        if call.place.reach < Reach.DOUBTFUL:
            yield from _arguments(call)
        yield from _results(call)


def _arguments(call: GpuCall) -> Iterator[Finding]:
    if what := next(filter(None, map(_unpicklable, call.sent)), None):
        text = f"{call.function.name} is given {what}, which cannot be pickled, so the call fails."
        cure = "Pass plain values, and make this one inside the function or at module level."
        if "gr." in what:
            cure = (
                "Call it from a handler without the decorator, which passes plain values such as event.index."
            )
        place = call.place if call.place.file else call.at_decorator  # Gradio calls a handler from no line.
        yield failure("unpicklable-argument", place, text, cure)


def _results(call: GpuCall) -> Iterator[Finding]:
    name = call.function.name
    for place in call.cuda_results:
        if place.reach < Reach.DOUBTFUL and call.place.handler:
            outcome = "fails" if call.function.is_ours else "fails or hangs"
            text = f"{name} returns a tensor on CUDA, which cannot leave the worker, so the call {outcome}."
            yield failure("cuda-result", place, text, "Call .cpu() on it before you return it.")
    made_there = [value for value in call.received if value not in call.copied]
    if what := next(filter(None, map(_unpicklable, made_there)), None):
        text = f"{name} returns {what}, which cannot be pickled for the web process, so the call fails."
        cure = "Return plain values. To stream, make the decorated function itself yield each item."
        place = call.at_decorator._replace(reach=Reach.SOMETIMES)
        yield failure("unpicklable-result", place, text, cure)


def _unpicklable(value: Value) -> str | None:
    match value:
        case Function(node=ast.Lambda()):
            return "a lambda"
        case Function(scope=scope) if scope.parent is not None:
            return f"the nested function {value.name}"
        case Collection(origin="generator"):
            return "a generator"
        case Object(origin):
            return _UNPICKLABLE.get(origin)
    return None
