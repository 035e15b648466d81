"""The patches through which gpu_dash learns of each new thread, and of each task of a thread pool.

Python does not tell a new thread which thread started it, and does not copy that thread's context variables.
Without the patches, a thread could not be linked to its call. Each is applied when its first hook is added,
and never removed.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

Run = Callable[[], None]
StartHook = Callable[[threading.Thread], Callable[[], None] | None]
"""A function that is called with each thread before it starts.

It may return another function, which undoes its work and is called if the thread fails to start.
"""

_POOL_MODULES = ("concurrent.futures", "multiprocessing", "anyio")

_hooks: list[StartHook] = []
_adding = threading.Lock()


def add_start_hook(hook: StartHook) -> None:
    """Call `hook` before each `Thread.start` from now on. Adding the same hook again does nothing."""
    if hook not in _hooks:
        with _adding:
            if not _hooks:
                _patch_start()
            if hook not in _hooks:
                _hooks.insert(0, hook)


def wrap_run(thread: threading.Thread, wrapper: Callable[[Run], None]) -> None:
    """Make a thread that has not started call `wrapper(run)` in place of its own `run()`."""
    run, was_replaced = thread.run, "run" in vars(thread)

    def wrapped() -> None:
        if not was_replaced:
            # This attribute makes a reference cycle, which would keep the thread's arguments alive.
            vars(thread).pop("run", None)
        wrapper(run)

    thread.run = wrapped  # type: ignore[method-assign]


def target_of(thread: threading.Thread) -> Any:
    """Return the `target` that the thread was given, or `None`."""
    return getattr(thread, "_target", None)


def is_gpu_dash_thread(thread: threading.Thread) -> bool:
    """Return whether this is one of gpu_dash's own background threads."""
    return thread.name.startswith("gpu-dash-")


def serves_other_calls(thread: threading.Thread) -> bool:
    """Return whether this is a pool's thread or one of ours. Those outlive the call that starts them."""
    module = getattr(target_of(thread) or type(thread), "__module__", "")
    return str(module).startswith(_POOL_MODULES) or is_gpu_dash_thread(thread)


@functools.cache
def wrap_pool_tasks(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """From now on, a `ThreadPoolExecutor` runs `wrap(function)` for each function that it is given."""
    from concurrent.futures import ThreadPoolExecutor

    original: Callable[..., Any] = ThreadPoolExecutor.submit

    @functools.wraps(original)
    def submit(pool: ThreadPoolExecutor, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # A subclass may look at the function, or pickle it.
        return original(
            pool, wrap(function) if type(pool) is ThreadPoolExecutor else function, *args, **kwargs
        )

    ThreadPoolExecutor.submit = submit  # type: ignore[method-assign,assignment]


def reset_after_fork() -> None:
    global _adding
    _adding = threading.Lock()


def _patch_start() -> None:
    original = threading.Thread.start

    @functools.wraps(original)
    def start(thread: threading.Thread) -> None:
        on_failure = [hook(thread) for hook in _hooks.copy()]
        try:
            return original(thread)
        except BaseException:
            for undo in filter(None, on_failure):
                undo()
            raise

    threading.Thread.start = start  # type: ignore[method-assign,assignment]
