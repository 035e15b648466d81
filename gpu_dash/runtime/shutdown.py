"""What every engine has to do when the process exits, is told to stop, or forks."""

from __future__ import annotations

import atexit
import os
import time
import weakref
from typing import Protocol

from ..core.call import Call
from ..history import History
from . import sigterm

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
        sigterm.precede(_on_sigterm)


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


def _forget_parent() -> None:
    """A forked child has none of the parent's threads, and must not use or close its database."""
    for engine in list(_engines):
        _inherited.append(engine.history)
        engine.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
