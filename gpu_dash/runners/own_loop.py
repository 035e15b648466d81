"""An `async` function as a plain one, for a worker or a pooled thread, where no event loop runs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator
from functools import partial
from typing import Any

from ..context import GPUContext
from ..functions import Args, Function, Kwargs
from .watchdog import TICK_S

_CANCEL_AGAIN_S = 0.15


def bind(function: Function, args: Args, kwargs: Kwargs, context: GPUContext) -> Callable[[], Any]:
    bound = function.bind(args, kwargs, context)
    if not function.is_async:
        return bound
    return partial(_stream, bound) if function.streams else partial(_result, bound)


def _result(bound: Callable[[], Any]) -> Any:
    async def one_item() -> Any:
        yield await bound()

    (value,) = _stream(one_item)
    return value


def _stream(bound: Callable[[], Any]) -> Generator[Any, None, None]:
    """One task runs the whole stream, as timeouts and task groups need. The loop pauses at each item."""
    import asyncio

    loop = asyncio.new_event_loop()
    items: list[Any] = []

    async def pump() -> None:
        async with contextlib.aclosing(bound()) as stream:
            async for item in stream:
                items.append(item)
                loop.stop()
                await asyncio.sleep(0)

    def stay_awake() -> None:
        loop.call_later(TICK_S, stay_awake)  # An interrupt cannot land while the loop sleeps.

    def pause(_task: object) -> None:
        loop.stop()

    task = loop.create_task(pump())
    task.add_done_callback(pause)
    stay_awake()
    try:
        while not task.done():
            loop.run_forever()
            if items:
                yield items.pop()
        task.result()
    finally:
        task.remove_done_callback(pause)
        try:
            while left := [other for other in asyncio.all_tasks(loop) if other.cancel()]:
                loop.run_until_complete(asyncio.wait(left, timeout=_CANCEL_AGAIN_S))
        finally:
            loop.close()
