"""Telling the maintainer, once, that a stopped stream has left a helper thread running in the app."""

from __future__ import annotations

import logging
import threading

from ..core import clock
from . import watchdog

GRACE_S = 3.0
_MOST_WARNED = 200

log = logging.getLogger("gpu_dash")

_warned: set[str] = set()


def look_for(function: str, earlier: list[threading.Thread]) -> None:
    """Only for a call that ran alone, or the threads could be another's."""
    new = (thread for thread in threading.enumerate() if thread not in earlier)
    # Only a plain Thread is sure to be at work. A pool's, or a library's own kind, may be meant to stay.
    helpers = [t for t in new if type(t) is threading.Thread and t.name.startswith("Thread-")]
    if not helpers or function in _warned or len(_warned) >= _MOST_WARNED:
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
