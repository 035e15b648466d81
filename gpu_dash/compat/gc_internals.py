"""The patch of `gc.collect`, through which the profiler learns that a collection has ended.

`gc.callbacks` would tell the same. But it would run Python code in every automatic collection too, and so
let threads switch inside C code that does not expect it.
"""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable


@functools.cache
def after_collect(callback: Callable[[], None]) -> None:
    """From now on, run `callback` at the end of each `gc.collect()`, on the thread that called it."""
    original = gc.collect

    @functools.wraps(original)
    def collect(generation: int = 2) -> int:
        found = original(generation)
        callback()
        return found

    gc.collect = collect
