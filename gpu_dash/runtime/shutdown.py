"""Stops calls and saves history when the process exits or gets SIGTERM, and resets engines after a fork.

The SIGTERM handler does its work first, and then does whatever would have happened without it.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import threading
import time
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

from ..core.call import Call
from ..history import History

_EXIT_WAIT_S = 1.0
_SAVE_WAIT_S = 4.0
_SIGTERM_WAIT_S = 5.0


class Engine(Protocol):
    """The part of `runtime.engine.Engine` that this module needs."""

    history: History

    def calls(self) -> list[Call]: ...

    def reset(self) -> None: ...


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
_inherited_histories: list[History] = []
"""The parent's histories, in a forked child. They are kept so that garbage collection does not close them.

Closing them would touch the parent's database from the child.
"""


def include(engine: Engine, keeps_history: bool) -> None:
    """Register an engine, so that its calls are stopped and its history is saved at exit and on SIGTERM."""
    _engines.add(engine)
    if keeps_history:
        _install_sigterm_handler(_on_sigterm)


def engines() -> list[Engine]:
    return list(_engines)


def _cancel_calls() -> list[Call]:
    calls = [call for engine in engines() for call in engine.calls()]
    for call in calls:
        call.cancel("the program is exiting")
    return calls


def _stop_calls() -> None:
    """Cancel every call, and wait briefly for the calls to end.

    The wait is needed because the process aborts if a thread is still inside torch when Python exits.
    """
    deadline = time.monotonic() + _EXIT_WAIT_S
    for call in _cancel_calls():
        call.wait_for_release(deadline)
    _cancel_calls()  # Calls that began during the wait must be recorded in the history too.


@atexit.register
def _on_exit() -> None:
    _stop_calls()
    for engine in engines():
        engine.history.close(_SAVE_WAIT_S)


def _on_sigterm(is_fatal: bool) -> None:
    if is_fatal:
        _stop_calls()
    for engine in engines():
        engine.history.save()


def reset_engines_after_fork() -> None:
    """Reset every engine in a forked child, which has no threads and must not touch the parent's database."""
    for engine in engines():
        _inherited_histories.append(engine.history)
        engine.reset()


class _SigtermHandler:
    """Runs `callback` on SIGTERM, and then the earlier handler or the default action."""

    def __init__(self, callback: Callable[[bool], None], earlier: Any) -> None:
        self.earlier = earlier
        self._callback = callback

    def __call__(self, number: int, frame: FrameType | None) -> None:
        # A handler that the app set later may call this one. The app then decides whether to exit.
        is_installed = signal.getsignal(number) is self
        # A process with pid 1, as in a container, ignores SIGTERM by default.
        is_fatal = is_installed and self.earlier == signal.SIG_DFL and os.getpid() != 1
        try:
            # Use a thread, because the interrupted code may hold a lock that the callback needs.
            thread = threading.Thread(
                target=self._callback, args=(is_fatal,), name="gpu-dash-exit", daemon=True
            )
            with contextlib.suppress(RuntimeError):  # No thread can start while the interpreter exits.
                thread.start()
                thread.join(_SIGTERM_WAIT_S)
        finally:
            if callable(self.earlier):
                self.earlier(number, frame)
            elif is_fatal:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)


def _install_sigterm_handler(callback: Callable[[bool], None]) -> None:
    """Run `callback(is_fatal)` on SIGTERM, before the existing handler.

    `is_fatal` says whether the signal is about to end the process. Off the main thread this does nothing,
    since only the main thread can set a handler.
    """
    earlier = signal.getsignal(signal.SIGTERM)
    # None means a handler that was set in C. Python cannot call such a handler, so leave it in place.
    if earlier is not None and not isinstance(earlier, _SigtermHandler):
        with contextlib.suppress(ValueError):
            signal.signal(signal.SIGTERM, _SigtermHandler(callback, earlier))


def restore_sigterm_handler() -> None:
    if isinstance(handler := signal.getsignal(signal.SIGTERM), _SigtermHandler):
        with contextlib.suppress(ValueError):
            signal.signal(signal.SIGTERM, handler.earlier)
