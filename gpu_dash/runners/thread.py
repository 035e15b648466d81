"""Running a call on a thread of this process, since weights that are on a GPU cannot be forked."""

from __future__ import annotations

from contextvars import copy_context
from functools import partial

from ..calls import Ending
from ..context import CURRENT
from ..functions import Function
from . import own_loop, torch_modes
from .base import Job, Start
from .guard import Guard


class ThreadRunner:
    def __init__(self, function: Function) -> None:
        self._function = function

    def prepare(self, job: Job) -> Start:
        return job.on_a_thread(partial(copy_context().run, self._run, job, torch_modes.capture()))

    def _run(self, job: Job, modes: torch_modes.Modes | None) -> Ending:
        call, function = job.call, self._function
        guard = Guard(call.terms, call.status, call.fail)
        CURRENT.set(guard.context)
        with torch_modes.enter(modes):
            bound = own_loop.bind(function, job.args, job.kwargs, guard.context)
            for item in guard.run(bound, function.streams, call.rouse):
                call.emit(item)
                # In step with the caller, as a bare generator is: many yield a list, then change it.
                call.resume.get()
        return Ending(call.status.failure(), guard.value, guard.take_error())
