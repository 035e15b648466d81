"""The clock for deadlines, a call's timings and the schedule of the background threads.

Always call `now` and `wait` through the module, as in `clock.now()`. Tests replace both functions to make
time pass, and a name imported directly would not be replaced.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

DAY_S = 86_400

now: Callable[[], float] = time.monotonic
"""Returns seconds since an arbitrary start. A forked worker gets the same values as its parent."""


def wait(event: threading.Event, seconds: float | None) -> bool:
    """Wait until `event` is set, or until this many seconds have passed. Return whether it is set."""
    return event.wait(seconds)
