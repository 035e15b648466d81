"""What every engine has to do when the process exits, is told to stop, or forks."""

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


class Engine(Protocol):
    history: History

    def calls(self) -> list[Call]: ...

    def reset(self) -> None: ...


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
_inherited: list[History] = []


def include(engine: Engine, keeps_history: bool) -> None:
    """Have the engine's calls stopped and its history saved at exit and on SIGTERM."""
    _engines.add(engine)
    if keeps_history:
        precede(_on_sigterm)


def _cancel_calls() -> list[Call]:
    calls = [call for engine in list(_engines) for call in engine.calls()]
    for call in calls:
        call.cancel("the program is exiting")
    return calls


def _stop_calls() -> None:
    """Cancel every call and wait for it, as a thread that is inside torch at exit aborts the process."""
    deadline = time.monotonic() + _EXIT_WAIT_S
    for call in _cancel_calls():
        call.wait_for_release(deadline)
    _cancel_calls()  # Calls that began during the wait need a record too.


@atexit.register
def _wind_down() -> None:
    _stop_calls()
    for engine in list(_engines):
        engine.history.close(_SAVE_WAIT_S)


def _on_sigterm(is_fatal: bool) -> None:
    if is_fatal:
        _stop_calls()
    for engine in list(_engines):
        engine.history.save()


def reset_engines_after_fork() -> None:
    """A forked child has none of the parent's threads, and must not use or close its database."""
    for engine in list(_engines):
        _inherited.append(engine.history)
        engine.reset()


_WAIT_S = 5.0


class _Handler:
    def __init__(self, first: Callable[[bool], None], earlier: Any) -> None:
        self.earlier = earlier
        self._first = first

    def __call__(self, number: int, frame: FrameType | None) -> None:
        # A handler that the app set later may call this one. The app then decides whether to exit.
        is_in_charge = signal.getsignal(number) is self
        # Process 1 ignores the signal by default.
        is_fatal = is_in_charge and self.earlier == signal.SIG_DFL and os.getpid() != 1
        try:
            # On a thread, as the code that the signal interrupted may hold a lock that it needs.
            first = threading.Thread(target=self._first, args=(is_fatal,), name="gpu-dash-exit", daemon=True)
            with contextlib.suppress(RuntimeError):  # No thread can start while the interpreter exits.
                first.start()
                first.join(_WAIT_S)
        finally:
            if callable(self.earlier):
                self.earlier(number, frame)
            elif is_fatal:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)


def precede(first: Callable[[bool], None]) -> None:
    """`first` is told whether the signal is about to end the process. Only the main thread can set this."""
    earlier = signal.getsignal(signal.SIGTERM)
    # None stands for a handler that was set in C, which we could not call.
    if earlier is not None and not isinstance(earlier, _Handler):
        with contextlib.suppress(ValueError):
            signal.signal(signal.SIGTERM, _Handler(first, earlier))


def restore_sigterm_handler() -> None:
    if isinstance(handler := signal.getsignal(signal.SIGTERM), _Handler):
        with contextlib.suppress(ValueError):
            signal.signal(signal.SIGTERM, handler.earlier)
