"""Running a call on a thread of this process, since weights that are on a GPU cannot be forked."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import copy_context
from functools import partial

from ..calls import Call, Ending
from ..context import CURRENT
from ..functions import Args, Function, Kwargs
from . import torch_modes
from .guard import Guard


class ThreadRunner:
    def __init__(self, function: Function) -> None:
        self._function = function

    def prepare(self, call: Call, args: Args, kwargs: Kwargs, duration_s: int | None) -> Callable[[], Ending]:
        return partial(copy_context().run, self._run, call, args, kwargs, torch_modes.capture())

    def _run(self, call: Call, args: Args, kwargs: Kwargs, modes: torch_modes.Modes | None) -> Ending:
        guard = Guard(call.terms, call.status, call.fail)
        CURRENT.set(guard.context)
        with torch_modes.enter(modes):
            for item in guard.run(self._function.bind(args, kwargs, guard.context), self._function.streams):
                call.emit(item)
                # In step with the caller, as a bare generator is: many yield a list, then change it.
                call.resume.get()
        return Ending(call.status.failure(), guard.value, guard.take_error())
