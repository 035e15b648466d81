"""Threads that are reused from call to call.

ThreadPoolExecutor does not fit: it joins its threads at exit, which an overdue call would block, and it
never lets an idle one go.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

IDLE_S = 10.0

Work = Callable[[], Callable[[], object]]
"""Does the work, and returns the step that wakes its caller.

The thread is back in the pool before that step, so a caller's next call finds it there.
"""

log = logging.getLogger("gpu_dash")

_idle: list[SimpleQueue[Work]] = []
_this_thread = threading.local()


def reset_after_fork() -> None:
    _idle.clear()


def submit(job: Work) -> None:
    try:
        jobs = _idle.pop()
    except IndexError:
        jobs = SimpleQueue()
        threading.Thread(target=_serve, args=(jobs,), name="gpu-dash-call", daemon=True).start()
    jobs.put(job)


def retire_this_thread() -> None:
    """Have the calling thread end with its present job."""
    _this_thread.is_retired = True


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
        is_retired = getattr(_this_thread, "is_retired", False)
        if not is_retired:
            _idle.append(jobs)
        try:
            wake_caller()
        except Exception:  # The thread is in the pool again, where a job may be waiting for it.
            log.exception("A call could not be finished.")
        if is_retired:
            return
        del job, wake_caller  # They hold the call's arguments and result.
