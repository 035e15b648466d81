"""Threads that are reused from call to call.

ThreadPoolExecutor does not fit: it joins its threads at exit, which an overdue call would block, and it
never lets an idle one go.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

IDLE_S = 10.0

Work = Callable[[], Callable[[], object]]
"""Does the work, and returns the step that wakes its caller.

The thread is back in the pool before that step, so a caller's next call finds it there.
"""

_idle: list[SimpleQueue[Work]] = []

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def submit(job: Work) -> None:
    try:
        jobs = _idle.pop()
    except IndexError:
        jobs = SimpleQueue()
        threading.Thread(target=_serve, args=(jobs,), name="gpu-dash-call", daemon=True).start()
    jobs.put(job)


def _serve(jobs: SimpleQueue[Work]) -> None:
    while True:
        try:
            job = jobs.get(timeout=IDLE_S)
        except Empty:
            try:
                _idle.remove(jobs)
            except ValueError:
                continue  # Just taken: its job is on the way.
            return
        wake_caller = job()
        _idle.append(jobs)
        wake_caller()
        del job, wake_caller  # They hold the call's arguments and result.
