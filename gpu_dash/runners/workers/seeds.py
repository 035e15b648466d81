"""Seeds for a new worker, which would otherwise repeat the random numbers of every worker before it.

They are drawn from the app's own generators, so an app that seeds those stays repeatable. Python itself
gives `random` a new seed after a fork.
"""

from __future__ import annotations

import contextlib
import os
import sys
from contextvars import ContextVar

_LIMIT = 2**31

_for_next_fork: ContextVar[dict[str, int] | None] = ContextVar("gpu_dash_seeds", default=None)
_inherited: dict[str, int] = {}


def draw_at_fork() -> None:
    """Draw seeds if this context forks a worker. ZeroGPU decides whether it does."""
    _for_next_fork.set({})


def apply() -> None:
    """Seed the generators of this new worker. torch's seed covers the CPU and every GPU."""
    if "numpy" in _inherited:
        sys.modules["numpy.random"].seed(_inherited["numpy"])
    if "torch" in _inherited:
        sys.modules["torch"].manual_seed(_inherited["torch"])


def _draw() -> None:
    if (seeds := _for_next_fork.get()) is not None:
        # The library may be absent, or another thread may be importing it.
        with contextlib.suppress(KeyError, AttributeError):
            seeds["numpy"] = int(sys.modules["numpy.random"].randint(_LIMIT))
        with contextlib.suppress(KeyError, AttributeError):
            seeds["torch"] = int(sys.modules["torch"].randint(_LIMIT, (), device="cpu"))


def _inherit() -> None:
    global _inherited
    _inherited = _for_next_fork.get() or {}
    _for_next_fork.set(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_draw, after_in_child=_inherit)
