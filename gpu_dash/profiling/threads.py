"""Reads the stacks of the threads that work for one call."""

from __future__ import annotations

import threading
from collections.abc import Callable
from types import FrameType

from ..core import thread_stacks
from .stacks import Site, has_app_line, sites_of


class CallThreads:
    """The call's own thread, the threads that it has started, and the pool threads that run its tasks.

    `running_frames` returns the call's own frames, outermost first, or none while its code is not running.
    """

    def __init__(
        self, running_frames: Callable[[], list[FrameType]], own_cpu_s: Callable[[], float | None]
    ) -> None:
        self.own_cpu_s = own_cpu_s
        self.suspendable: object = None
        """The call's generator or coroutine, or the frame of its `with` block."""
        self.helpers: dict[int, tuple[Site, ...]] = {}
        """The stack that started each helper thread, by the thread's id."""
        self._running_frames = running_frames

    def current_stack(self) -> tuple[Site, ...]:
        """Return the stack of the thread that calls this, which is one of the call's threads."""
        if (origin := self.helpers.get(thread_id := threading.get_ident())) is None:
            return self._own_stack()[0]
        return origin + _sites_from(thread_stacks.innermost_frames()[thread_id])

    def working_stacks(self) -> list[tuple[Site, ...]]:
        """Return the stack of each thread that is at work, or the call's own stack if all are waiting.

        A helper's stack continues the stack that started it. So `Thread(target=model.generate).start()` gets
        the time of generating, and the loop that waits for the tokens does not.
        """
        own, is_suspended = self._own_stack()
        working = []
        if helpers := self.helpers.copy():
            innermost = thread_stacks.innermost_frames()
            for thread_id, origin in helpers.items():
                if (sites := _sites_from(innermost.pop(thread_id, None))) and not sites[-1][0].is_waiting:
                    working.append(origin + sites)
            innermost.clear()  # It holds this function's own frame, and that cycle would keep every stack.
        if own and not (working and (is_suspended or own[-1][0].is_waiting)):
            working.append(own)
        return working

    def _own_stack(self) -> tuple[tuple[Site, ...], bool]:
        """Return the call's own stack, and whether it is suspended at a `yield` or an `await`."""
        sites = sites_of(self._running_frames())
        if self.suspendable is None or has_app_line(sites):
            return sites, False
        suspended = sites_of(thread_stacks.suspended_frames(self.suspendable))
        return (suspended, True) if has_app_line(suspended) or not sites else (sites, False)


def without_library_calls(stack: tuple[Site, ...]) -> tuple[Site, ...]:
    """Return a stack down to the app's innermost line, with only the phase's frames beneath that line."""
    last = max((index for index, (_, line) in enumerate(stack) if line), default=0)
    return (*stack[: last + 1], *(site for site in stack[last + 1 :] if site[0].tag))


def _sites_from(innermost: FrameType | None) -> tuple[Site, ...]:
    return sites_of(reversed(thread_stacks.outwards_from(innermost)))
