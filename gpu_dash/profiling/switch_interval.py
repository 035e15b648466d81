"""Shortens Python's thread switch interval while a sample would otherwise land on the wrong line.

The sampler needs the GIL. A thread that runs Python code gives it up only after the switch interval, 5 ms by
default, unless it first reaches a line that releases it, such as a sleep or a torch operation. That later
line would get the time of the Python code before it.

A short interval slows down threads that compete for the GIL, so it is used only for a call that runs alone.
"""

from __future__ import annotations

import sys

_SHORT_US = 101
"""An odd value, which no app would choose, so that it can be told from the app's own."""

_apps_interval_s = 0.005


def shorten() -> None:
    global _apps_interval_s
    if (interval_s := sys.getswitchinterval()) * 1e6 > _SHORT_US + 1:
        _apps_interval_s = interval_s
        sys.setswitchinterval((_SHORT_US + 0.5) / 1e6)  # Python rounds it down to whole microseconds.


def restore() -> None:
    """Put the app's interval back, unless the app has set another in the meantime."""
    if round(sys.getswitchinterval() * 1e6) == _SHORT_US:
        sys.setswitchinterval(_apps_interval_s)
