"""Traces what an app would do on ZeroGPU, from its syntax trees alone.

The tracer walks through the app's start as Python would, with values that may be unknown. It then walks
through each handler. It records the calls into libraries, the GPU calls, and the reads and writes of shared
objects. Its layers, lowest first, are the classes `Machine`, `Evaluator`, `Executor`, `Caller` and `Tracer`.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator

from ..project import Project
from . import handlers
from .calls import Tracer
from .memory import Changes, TooManySteps
from .records import Handler, Trace
from .values import ANY_KEY, next_serial

_RECURSION_LIMIT = 4000


def trace(project: Project) -> Trace:
    tracer = Tracer(project)
    try:
        with _deeper_recursion():
            tracer.load_module("__main__", "__main__")
            tracer.trace.launch_serial = next_serial()
            _visit(tracer)
    except (TooManySteps, RecursionError):
        tracer.trace.stopped_at = tracer.here()
    return tracer.trace


@contextlib.contextmanager
def _deeper_recursion() -> Iterator[None]:
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, _RECURSION_LIMIT))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def _visit(tracer: Tracer) -> None:
    """Follow each handler. Then follow again those that read something that a handler has changed."""
    found = tracer.trace
    # If the interface was not found, any GPU function that was not called at start may be a handler.
    if not found.handlers:
        called = {call.function for call in found.gpu_calls}
        found.handlers += [
            Handler(f, None, place.reach) for f, place in found.gpu_functions if f not in called
        ]
    unique = list({(h.function, tuple(h.inputs or ())): h for h in found.handlers}.values())
    changed = {slot for handler in unique for slot in _call_handler(tracer, handler)}
    changed |= {(target, ANY_KEY) for target, _ in changed}
    affected = {read.place.handler for read in found.reads if read.slot in changed}
    for handler in filter(affected.__contains__, unique):
        _call_handler(tracer, handler)


def _call_handler(tracer: Tracer, handler: Handler) -> Changes:
    """Follow one call of a handler, and return its changes to what all visitors share."""
    tracer.visits.clear()
    with tracer.within(handler=handler, reach=handler.reach):
        call = functools.partial(tracer.call, handler.function, handlers.arguments_for(handler))
        result, changes = tracer.memory.attempt(call)
    handler.results += tracer.contents([result])
    shared = {slot: value for slot, value in changes.items() if tracer.trace.is_shared(slot[0])}
    tracer.memory.merge([shared, {}])  # Another visitor may come before this one, or after.
    return shared
