"""Runs a call on a thread of this process.

This is the default, because a forked process cannot use weights that its parent has put on a GPU.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any

from ..core.call import CallResult
from ..core.context import CURRENT, GPUContext
from ..core.signature import UserFunction
from ..limits import leaked_threads, torch_state
from ..limits.guard import Guard
from . import thread_pool
from .base import BlockingWork, Job, Work


class ThreadRunner:
    def __init__(self, function: UserFunction) -> None:
        self._function = function
        self._streams = function.streams

    def prepare(self, job: Job) -> Work:
        return BlockingWork(job, partial(copy_context().run, self._run, job, torch_state.capture_modes()))

    def _bind(self, job: Job, context: GPUContext) -> Callable[[], Any]:
        return self._function.bind(job.args, job.kwargs, context)

    def _run(self, job: Job, modes: torch_state.Modes | None) -> CallResult:
        call = job.call
        guard = Guard(call.spec, call.status, call.fail)
        CURRENT.set(guard.context)
        earlier = threading.enumerate() if self._streams else None
        try:
            with torch_state.enter_modes(modes):
                for item in guard.run(self._bind(job, guard.context), self._streams):
                    call.emit(item)
                    # Wait for the caller, as a plain generator does. Many functions yield a list and then
                    # change it, so running ahead would change an item before the caller reads it.
                    call.resume.get()
        finally:
            if guard.interrupter.was_interrupted:
                # Do not reuse this thread: its thread-local state, such as torch's modes, may be half set.
                thread_pool.retire_this_thread()
        if earlier is not None and call.status.stopping and not call.status.shared:
            leaked_threads.warn_if_leaked(call.spec.name, earlier)
        result = CallResult(call.status.failure(), guard.take_value(), guard.take_error())
        if call.status.stopping and guard.helpers.are_generating():
            call.set_result(result)  # Wake the caller now, but keep the slot until the helper threads end.
            guard.wait_for_helpers()
        return result
