"""Warns, once for each function, when a stopped stream leaves a helper thread running."""

from __future__ import annotations

import logging
import threading

from ..core import clock
from . import watchdog

GRACE_S = 3.0
_MAX_WARNED = 200

log = logging.getLogger("gpu_dash")

_warned: set[str] = set()


def warn_if_leaked(function: str, earlier: list[threading.Thread]) -> None:
    """Warn if a thread that is not in `earlier` is still alive after `GRACE_S`.

    Use this only for a call that ran alone. If calls overlapped, the new threads could belong to another
    call.
    """
    new = (thread for thread in threading.enumerate() if thread not in earlier)
    # Count only plain, unnamed threads. A pool's thread or a library's subclass may be meant to keep running.
    helpers = [t for t in new if type(t) is threading.Thread and t.name.startswith("Thread-")]
    if not helpers or function in _warned or len(_warned) >= _MAX_WARNED:
        return
    look_at = clock.now() + GRACE_S

    def check(now: float) -> float:
        if now >= look_at:
            watchdog.unwatch(check)
            if function not in _warned and any(helper.is_alive() for helper in helpers):
                _warned.add(function)
                log.warning(
                    "%s was stopped, but a thread that it started runs on. Have it poll "
                    "gpu_context.cancelled.",
                    function,
                )
        return look_at - now

    watchdog.watch(check)
