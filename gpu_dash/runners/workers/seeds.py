"""Gives each forked worker its own random seeds.

A fork copies the random generators, so every worker would repeat the same numbers. The seeds are drawn from
the app's own generators, so an app that seeds those stays repeatable. Python itself reseeds `random` after a
fork.
"""

from __future__ import annotations

import contextlib
import sys
from contextvars import ContextVar

_SEED_LIMIT = 2**31

_seeds_for_next_fork: ContextVar[dict[str, int] | None] = ContextVar("gpu_dash_seeds", default=None)
_inherited_seeds: dict[str, int] = {}


def request() -> None:
    """Ask for new random seeds for any worker that is forked from the current `contextvars` context.

    The seeds are drawn only at a fork, because on ZeroGPU it is `spaces` that decides whether to fork.
    """
    _seeds_for_next_fork.set({})


def apply() -> None:
    """Seed the random generators of this new worker. torch's seed covers the CPU and every GPU."""
    if "numpy" in _inherited_seeds:
        sys.modules["numpy.random"].seed(_inherited_seeds["numpy"])
    if "torch" in _inherited_seeds:
        sys.modules["torch"].manual_seed(_inherited_seeds["torch"])


def draw() -> None:
    """In the parent, just before a fork, draw the seeds if `request` asked for them."""
    if (seeds := _seeds_for_next_fork.get()) is not None:
        # The library may be absent, or another thread may be importing it.
        with contextlib.suppress(KeyError, AttributeError):
            seeds["numpy"] = int(sys.modules["numpy.random"].randint(_SEED_LIMIT))
        with contextlib.suppress(KeyError, AttributeError):
            seeds["torch"] = int(sys.modules["torch"].randint(_SEED_LIMIT, (), device="cpu"))


def inherit() -> None:
    """In the child, just after a fork, keep the drawn seeds for `apply`."""
    global _inherited_seeds
    _inherited_seeds = _seeds_for_next_fork.get() or {}
    _seeds_for_next_fork.set(None)
