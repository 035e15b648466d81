"""How often a deploy is wrongly called a regression, and how often a real slowdown is found.

Each seeded deploy has synthetic calls before and after it, which go through the product's own comparison.
"""

from __future__ import annotations

import argparse
import collections
import itertools
import math
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gpu_dash.durations import features
from gpu_dash.history import StoredCall
from gpu_dash.insights.deploys import comparison, origins, report

from . import workloads

SLOWDOWN = 1.25
WITHIN_CALLS = 50
_LOOKS = (10, 20, 30, 40, 50, 75, 100, 150, 200)
"""The alerts look again as calls arrive, so a false alarm at any of these counts."""
SCENARIOS = (
    "nothing changed",
    "only the mix of inputs changed",
    "25 % slower",
    "25 % slower, and a new mix",
)


def upscale(chance: random.Random, progress: float = 0) -> workloads.Work:
    """An image model on a noisy machine. A dropdown picks the model, and large images are cut into tiles."""
    model, per_megapixel_s = chance.choice((("fast", 0.5), ("anime", 2.1), ("general", 0.9)))
    pixels = int(chance.lognormvariate(math.log(600_000), 0.6))
    run_s = 0.4 + per_megapixel_s * pixels / 1e6 * (1.5 if pixels > 1_200_000 else 1)
    return {"pixels": pixels, "model": model}, run_s * chance.lognormvariate(0, 0.15)


WORKLOADS = {"diffusion": workloads.diffusion, "audio": workloads.audio, "upscale": upscale}
UNEXPLAINED = {"chat": workloads.chat}


class Traffic(NamedTuple):
    """The calls of one deploy."""

    draw: Callable[[random.Random], workloads.Work]
    chance: random.Random
    time_limit_s: float
    speed: float
    best_of: int = 1
    """With more than 1, visitors choose the largest of this many inputs."""

    def calls(self) -> Iterator[StoredCall]:
        chance, drift, outcome = self.chance, 0.0, "ok"
        for number in itertools.count():
            arguments, size_s = self._choose()
            drift = 0.9 * drift + chance.gauss(0, 0.01)  # The machine's load comes and goes.
            is_cold = number == 0 or chance.random() < 0.2 or outcome != "ok"  # A failure ends the worker.
            run_s = (size_s + 0.3 * is_cold) * self.speed * math.exp(drift) * (3 if number == 0 else 1)
            outcome = "time_limit" if run_s > self.time_limit_s else "ok"
            outcome = "error" if chance.random() < 0.01 else outcome
            yield StoredCall(
                id=str(number),
                function="f",
                outcome=outcome,
                run_s=min(run_s, self.time_limit_s),
                cold=is_cold,
                startup_s=chance.lognormvariate(math.log(2), 0.3) * is_cold,
                peak_memory_mb=500 + 200 * self._typical_s(arguments),
                figures=features.to_json(features.extract(arguments)),
            )

    def _choose(self) -> workloads.Work:
        drawn = [self.draw(self.chance) for _ in range(self.best_of)]
        return max(drawn, key=lambda work: self._typical_s(work[0]))

    @staticmethod
    def _typical_s(arguments: dict[str, object]) -> float:
        """Return the size of a request from its arguments alone, so that choosing by it chooses no noise."""
        figures = collections.defaultdict(float, features.extract(arguments))
        return (
            figures["steps"] * figures["width"] * figures["height"] / 7e6
            + figures["seconds(audio)"] / 25
            + figures["pixels"] / 3e5
            + figures["max_new_tokens"] / 300
        )


def regressions(draw: Callable[[random.Random], workloads.Work], scenario: str, seed: int) -> set[str]:
    """Return the kinds of regression that one deploy is found to have."""
    chance = random.Random(f"{scenario} {seed}")
    # The largest few requests run out of time, so a new mix of inputs also changes the share that fails.
    limit_s = sorted(draw(chance)[1] for _ in range(100))[chance.choice((95, 99))] * 1.2
    earlier = Traffic(draw, chance, limit_s, 1).calls()
    before = list(itertools.islice(earlier, chance.choice((50, 100, report.CALLS_BEFORE))))
    is_slower, host = "slower" in scenario, chance.lognormvariate(0, 0.02)  # No two machines are just alike.
    best_of = chance.choice((2, 3, 5)) if "mix" in scenario else 1
    later = Traffic(draw, chance, limit_s, host * (SLOWDOWN if is_slower else 1), best_of).calls()
    after = list(itertools.islice(later, WITHIN_CALLS if is_slower else max(_LOOKS)))
    new = set(map(origins.identity, after)) - set(map(origins.identity, before))
    looks = (count for count in _LOOKS if count <= len(after))
    return {kind for count in looks for kind in comparison.compare(before, after[:count], new).regressions}


def share_flagged(
    kinds_of_work: dict[str, Callable[..., workloads.Work]], scenario: str, deploys: int
) -> float:
    """Return the share of deploys with a slowdown that was found, or else with any false alarm."""
    flagged, draws = collections.Counter[str](), itertools.cycle(kinds_of_work.items())
    for seed, (name, draw) in zip(range(deploys), draws, strict=False):
        found = regressions(draw, scenario, seed)
        flagged[name] += "slower" in found if "slower" in scenario else bool(found)
    each = ", ".join(f"{name} {count}" for name, count in flagged.items())
    print(f"{scenario}: {flagged.total():,} of {deploys:,} flagged ({each})", flush=True)
    return flagged.total() / deploys


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deploys", type=int, default=1000, help="for each scenario")
    count = parser.parse_args().deploys
    for kinds_of_work in (WORKLOADS, UNEXPLAINED):
        for name in SCENARIOS:
            share_flagged(kinds_of_work, name, count)
