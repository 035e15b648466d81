"""Seeded kinds of work for the quota benchmark. Each gives a call's arguments and the seconds that it runs.

All are made up but `render`, which times the demo's own function. They are set to hold a GPU for about 5 s.
"""

from __future__ import annotations

import itertools
import math
import random
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Work = tuple[dict[str, Any], float]


class Workload(NamedTuple):
    draw: Callable[[random.Random, float], Work]
    """Is also told how far the benchmark has got, from 0 to 1."""
    is_explained: bool = True
    """By the arguments."""


def _jitter(chance: random.Random) -> float:
    """5 % as a rule, and up to half as long again in one call of fifty."""
    return chance.lognormvariate(0, 0.05) * (chance.uniform(1, 1.5) if chance.random() < 0.02 else 1)


def diffusion(chance: random.Random, progress: float = 0) -> Work:
    steps = 28 if chance.random() < 0.6 else chance.randint(10, 50)
    sides = (512, 768, 1024, 1280)
    width, height = (1024, 1024) if chance.random() < 0.6 else (chance.choice(sides), chance.choice(sides))
    arguments = {"prompt": "x" * chance.randint(10, 400), "steps": steps, "width": width, "height": height}
    arguments |= {"guidance": chance.choice((3.5, 3.5, 5.0, 7.5)), "seed": chance.randrange(2**31)}
    return arguments, (0.6 + 3.9 * steps / 28 * width * height / 1024**2) * _jitter(chance)


def chat(chance: random.Random, progress: float = 0) -> Work:
    """The longest reply of a hundred is seven times the median, unless the visitor's limit ends it."""
    limit = chance.choices((256, 512, 1024, 2048), (1, 2, 6, 1))[0]
    history = [{"role": "user", "content": "x" * chance.randint(5, 900)} for _ in range(chance.randrange(12))]
    arguments = {"message": "x" * chance.randint(5, 600), "history": history, "max_new_tokens": limit}
    tokens = min(limit, chance.lognormvariate(math.log(120), 0.85))
    return arguments, (0.2 + 0.01 * len(history) + tokens / 42) * _jitter(chance)


def audio(chance: random.Random, progress: float = 0) -> Work:
    """A speech model that works through windows of 30 s."""
    seconds, timestamps = min(900, chance.lognormvariate(math.log(70), 0.8)), chance.random() < 0.25
    sound = 16_000, np.broadcast_to(np.int16(0), int(16_000 * seconds))
    run_s = 0.3 + (0.25 * math.ceil(seconds / 30) + 0.027 * seconds) * (1.4 if timestamps else 1)
    return {"audio": sound, "timestamps": timestamps}, run_s * _jitter(chance)


def slowing(chance: random.Random, progress: float) -> Work:
    """Diffusion that turns twice as slow halfway, with no change to its code."""
    arguments, run_s = diffusion(chance)
    return arguments, run_s * (2 if progress >= 0.5 else 1) / 1.4


def render(runs: int) -> Workload:
    """Times real runs now, on this machine, and scales them to a mean of 4.3 s.

    They are replayed in turn. With more of them than a learner keeps, none is met while it is remembered.
    """
    from app import DEVICE, julia

    chance, timed = random.Random(0), []
    julia(256, 20, DEVICE)
    for _ in range(runs):
        size, steps = 64 * chance.randint(8, 16), 10 * chance.randint(10, 30)
        began = time.perf_counter()
        julia(size, steps, DEVICE)
        timed.append(({"size": size, "steps": steps}, time.perf_counter() - began))
    scale = 4.3 * runs / sum(seconds for _, seconds in timed)
    print(f"{runs} renders were timed on {DEVICE}, and their times multiplied by {scale:.1f}.", flush=True)
    works = itertools.cycle([(arguments, seconds * scale) for arguments, seconds in timed])
    return Workload(lambda *_: next(works))


MADE_UP = {
    "diffusion": Workload(diffusion),
    "chat": Workload(chat, is_explained=False),
    "audio": Workload(audio),
    "slowing": Workload(slowing),
}
