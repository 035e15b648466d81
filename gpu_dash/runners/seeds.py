"""Seeds for a new worker, which would otherwise repeat the random numbers of every worker before it.

They are drawn from the app's own generators, so an app that seeds those stays repeatable.
"""

from __future__ import annotations

import sys

_LIMIT = 2**31


def draw() -> dict[str, int]:
    seeds = {}
    if (numpy := sys.modules.get("numpy.random")) is not None:
        seeds["numpy"] = int(numpy.randint(_LIMIT))
    if (torch := sys.modules.get("torch")) is not None:
        seeds["torch"] = int(torch.randint(_LIMIT, (), device="cpu"))
    return seeds


def sow(seeds: dict[str, int]) -> None:
    if "numpy" in seeds:
        sys.modules["numpy.random"].seed(seeds["numpy"])
    if "torch" in seeds:
        sys.modules["torch"].manual_seed(seeds["torch"])
