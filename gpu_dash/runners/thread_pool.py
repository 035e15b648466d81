"""A pool of threads that are reused from call to call.

ThreadPoolExecutor is not used, for two reasons. It joins its threads at exit, so a stuck call would block the
exit. And it never ends an idle thread.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

IDLE_S = 10.0

T = TypeVar("T")
_Job = tuple[Callable[[], Any], Callable[[Any], object] | None]

log = logging.getLogger("gpu_dash")

_idle: list[SimpleQueue[_Job]] = []
_this_thread = threading.local()


def reset_after_fork() -> None:
    _idle.clear()


def submit(work: Callable[[], T], then: Callable[[T], object] | None = None) -> None:
    """Run `work` on a pooled thread, and pass its value to `then`, which must not block.

    The thread is back in the pool before `then` runs. So a caller that `then` wakes can reuse the thread.
    """
    try:
        jobs = _idle.pop()
    except IndexError:
        jobs = SimpleQueue()
        threading.Thread(target=_serve, args=(jobs,), name="gpu-dash-call", daemon=True).start()
    jobs.put((work, then))


def retire_this_thread() -> None:
    """Make the calling thread exit after its current job, instead of returning to the pool."""
    _this_thread.is_retired = True


def _serve(jobs: SimpleQueue[_Job]) -> None:
    while True:
        try:
            work, then = jobs.get(timeout=IDLE_S)
        except Empty:
            try:
                _idle.remove(jobs)
            except ValueError:
                continue  # `submit` has just taken this thread, and is about to send a job.
            return
        value = work()
        is_retired = getattr(_this_thread, "is_retired", False)
        if not is_retired:
            _idle.append(jobs)
        try:
            if then is not None:
                then(value)
        except Exception:  # Keep the thread alive: it is back in the pool, and may already have its next job.
            log.exception("A call could not be finished.")
        if is_retired:
            return
        del work, then, value  # An idle thread must not keep the call's arguments and result in memory.
