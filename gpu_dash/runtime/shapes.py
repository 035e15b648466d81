"""The caller's side of a call, in each of the four shapes that a function can have.

Gradio tells them apart by inspection, so each wrapper is a real function of its kind.
"""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Callable, Generator
from contextlib import aclosing, closing
from typing import Any

from ..core.context import GPUContext, enclosing_context, entered
from .decorated_function import Task


def wrap(task: Task) -> Callable[..., Any]:
    function = task.function
    shapes = (_plain, _stream) if not function.is_async else (_awaited, _async_stream)
    wrapper = shapes[function.streams](task)
    function.disguise(wrapper)
    return wrapper


def _plain(task: Task) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (context := task.inline_context(args, kwargs)) is not None:
            with _noticing_failure(context), entered(context):
                return task.function.bind(args, kwargs, context)()
        call = task.open()
        try:
            task.submit(call, args, kwargs)
            call.receive()
            return call.conclude()
        finally:
            call.cancel("its caller was interrupted")

    return wrapper


def _stream(task: Task) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, None, Any]:
        if (context := task.inline_context(args, kwargs)) is not None:
            with closing(task.function.bind(args, kwargs, context)()) as items, _noticing_failure(context):
                while True:
                    with entered(context):
                        try:
                            value = next(items)
                        except StopIteration as end:
                            return end.value
                    yield value
        call = task.open()
        try:
            task.submit(call, args, kwargs)
            while (item := call.receive()) is not None:
                yield item.value
                call.resume.put(None)
            return call.conclude()
        finally:
            call.cancel("its stream was closed")

    return wrapper


def _awaited(task: Task) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (context := task.inline_context(args, kwargs)) is not None:
            with _noticing_failure(context), entered(context):
                return await task.function.bind(args, kwargs, context)()
        call = task.open()
        try:
            task.submit(call, args, kwargs)
            await call.await_item()
            return call.conclude(linger=False)
        finally:
            call.cancel("its caller was cancelled")

    return wrapper


def _async_stream(task: Task) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        if (context := task.inline_context(args, kwargs)) is not None:
            async with aclosing(task.function.bind(args, kwargs, context)()) as items:
                with _noticing_failure(context):
                    while True:
                        with entered(context):
                            try:
                                value = await anext(items)
                            except StopAsyncIteration:
                                return
                        yield value
        call = task.open()
        try:
            task.submit(call, args, kwargs)
            while (item := await call.await_item()) is not None:
                yield item.value
                call.resume.put(None)
            call.conclude(linger=False)
        finally:
            call.cancel("its stream was closed")

    return wrapper


class _noticing_failure:
    """Let an inline call's helper threads see it raise or close, unless the context is an outer call's."""

    def __init__(self, context: GPUContext) -> None:
        self._status = context._status if context is not enclosing_context() else None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not None and self._status is not None:
            self._status.cancelled_at = time.monotonic()
