"""Connects engines to Gradio's queue: it names the waiting visitors, and gives each refusal to one engine."""

from __future__ import annotations

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..compat import gradio_queue
from ..config.per_function import MAX_NAME
from ..core.records import Priority
from ..core.text import clip

_MAX_LAYERS = 20


class QueuedVisitor(NamedTuple):
    """An event that waits in Gradio's queue."""

    function: str
    waited_s: float


class Handler(NamedTuple):
    """What a record says about the function that handles an event."""

    name: str
    priority: Priority = "normal"


class _Decorated(NamedTuple):
    handler: Handler
    watch: weakref.ref[QueueWatch]


_decorated: weakref.WeakKeyDictionary[Callable[..., Any], _Decorated] = weakref.WeakKeyDictionary()
"""The wrapper of every decorated function."""
_first_watch: weakref.WeakKeyDictionary[Any, weakref.ref[QueueWatch]] = weakref.WeakKeyDictionary()
"""The first `QueueWatch` that watched each queue."""
_last_to_decorate: weakref.ref[QueueWatch] | None = None


class QueueWatch:
    """One engine's view of the queues of the Gradio apps that it serves.

    `record` records a refusal. It runs on the server's event loop.
    """

    def __init__(self, record: Callable[[Handler, gradio_queue.Refusal], object]) -> None:
        self.record = record
        self._queues: dict[int, weakref.ref[Any]] = {}

    def add_function(self, wrapper: Callable[..., Any], handler: Handler) -> None:
        """Note a decorated function, so that its events get its name and its refusals come to this engine."""
        global _last_to_decorate
        _last_to_decorate = weakref.ref(self)
        _decorated[wrapper] = _Decorated(handler, _last_to_decorate)
        gradio_queue.patch(_on_refusal)

    def watch(self, queue: Any) -> None:
        """Include the queue's waiting visitors and refusals from now on. A second call does nothing."""
        if queue is None or ((known := self._queues.get(id(queue))) is not None and known() is queue):
            return
        gradio_queue.patch(_on_refusal)
        with contextlib.suppress(TypeError):  # A later Gradio's queue may allow no weak reference.
            self._queues[id(queue)] = weakref.ref(queue)
            if _alive(_first_watch.get(queue)) is None:
                _first_watch[queue] = weakref.ref(self)

    def visitors(self) -> list[QueuedVisitor]:
        """Return the events that wait in the watched queues, longest wait first."""
        names: dict[int, str] = {}
        visitors = []
        queues = [queue for reference in self._queues.copy().values() if (queue := reference()) is not None]
        for queue in queues:
            for function, waited_s in gradio_queue.waiting_events(queue):
                if id(function) not in names:
                    names[id(function)] = _identify(function)[0].name
                visitors.append(QueuedVisitor(names[id(function)], waited_s))
        return sorted(visitors, key=lambda visitor: -visitor.waited_s)


def _on_refusal(refusal: gradio_queue.Refusal) -> None:
    """Record a refusal with the handler's own engine, or else with the first that watched the queue.

    Before any engine watches the queue, the engine of the latest decorated function gets the record.
    """
    handler, own = _identify(refusal.handler)
    if (watch := own or _alive(_first_watch.get(refusal.queue)) or _alive(_last_to_decorate)) is not None:
        watch.record(handler, refusal)


def _alive(reference: weakref.ref[QueueWatch] | None) -> QueueWatch | None:
    return None if reference is None else reference()


def _identify(function: object) -> tuple[Handler, QueueWatch | None]:
    """Return a handler's name and priority, and its engine's watch if it is a decorated function."""
    name = "fn"  # This is Gradio's name for a handler that has none.
    with contextlib.suppress(Exception):  # A callable object's attributes and hash are the app's own code.
        for layer in _layers(function):
            name = str(getattr(layer, "__name__", type(layer).__name__))
            if isinstance(layer, types.FunctionType) and (decorated := _decorated.get(layer)) is not None:
                return decorated.handler, decorated.watch()
    return Handler(clip(name[:MAX_NAME])), None


def _layers(function: object) -> Iterator[object]:
    """Yield a handler and then what it wraps, as a partial, a bound method or `gr.ChatInterface` does."""
    for _ in range(_MAX_LAYERS):
        if function is None:
            return
        yield function
        if isinstance(function, functools.partial):
            function = function.func
        elif isinstance(function, types.MethodType):
            function = function.__func__
        else:
            function = getattr(function, "__wrapped__", None)
