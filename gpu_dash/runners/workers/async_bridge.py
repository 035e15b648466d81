"""Runs an `async` function as a plain one, in a worker or on a pooled thread, where no event loop runs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator
from functools import partial
from typing import TYPE_CHECKING, Any

from ... import profiling
from ...core.context import GPUContext
from ...core.signature import Args, Kwargs, UserFunction
from ...limits.watchdog import TICK_S

if TYPE_CHECKING:
    import asyncio

_CANCEL_AGAIN_S = 0.15

_kept_loops: list[asyncio.AbstractEventLoop] = []


def bind(
    function: UserFunction, args: Args, kwargs: Kwargs, context: GPUContext, keep_loop: bool = False
) -> Callable[[], Any]:
    """Bind the arguments, and return a plain callable even if the function is async.

    A worker passes `keep_loop`, to reuse one event loop for all its calls. An async HTTP client that the app
    creates at module level works only on the first loop that uses it.
    """
    bound = function.bind(args, kwargs, context)
    if not function.is_async:
        return bound
    return partial(stream if function.streams else run, bound, keep_loop)


def run(bound: Callable[[], Any], keep_loop: bool = False) -> Any:
    async def one_item() -> Any:
        yield await bound()

    (value,) = stream(one_item, keep_loop)
    return value


def stream(bound: Callable[[], Any], keep_loop: bool = False) -> Generator[Any, None, None]:
    """Yield the items of an async generator, pausing the event loop at each item.

    One task runs the whole stream, because an asyncio timeout or task group must start and end in the same
    task.
    """
    import asyncio

    loop = _kept_loops.pop() if keep_loop and _kept_loops else asyncio.new_event_loop()
    items: list[Any] = []
    alarm: asyncio.TimerHandle

    async def pump() -> None:
        async with contextlib.aclosing(bound()) as source:
            profiling.follow(source)
            async for item in source:
                items.append(item)
                loop.stop()
                await asyncio.sleep(0)

    def stay_awake() -> None:
        nonlocal alarm
        # Wake the loop at every tick, because the thread cannot be interrupted while the loop sleeps.
        alarm = loop.call_later(TICK_S, stay_awake)

    def pause(_task: object) -> None:
        loop.stop()

    task = loop.create_task(pump())
    task.add_done_callback(pause)
    alarm = loop.call_later(TICK_S, stay_awake)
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
            alarm.cancel()
            if keep_loop:
                _kept_loops.append(loop)
            else:
                loop.close()
