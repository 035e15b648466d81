"""A queue with one reader, which may be a thread or a coroutine."""

from __future__ import annotations

import contextlib
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")

_SIGNAL_POLL_S = 0.5
"""How often a blocked `get` wakes, so that signal handlers can run.

A signal that arrives just before a wait begins does not end that wait, and its handler runs only afterwards.
"""


class Mailbox(Generic[T]):
    def __init__(self) -> None:
        self._queue: SimpleQueue[T] = SimpleQueue()
        self._waiter: asyncio.Future[None] | None = None

    def put(self, item: T) -> None:
        """Add an item.

        This takes no lock, so it cannot deadlock on any thread, even when the garbage collector calls it.
        """
        self._queue.put(item)
        if (waiter := self._waiter) is not None:
            with contextlib.suppress(RuntimeError):  # The reader's event loop has been closed.
                waiter.get_loop().call_soon_threadsafe(_wake, waiter)

    def get(self, timeout: float | None = None) -> T:
        while timeout is None:
            try:
                return self._queue.get(timeout=_SIGNAL_POLL_S)
            except Empty:
                pass
        return self._queue.get(timeout=timeout)

    async def wait_for_item(self) -> None:
        """Return once `get` will not block."""
        import asyncio

        try:
            while self._queue.empty():
                self._waiter = waiter = asyncio.get_running_loop().create_future()
                if self._queue.empty():
                    await waiter
        finally:
            self._waiter = None


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
