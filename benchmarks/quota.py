"""Runs for each anonymous visitor, under four ways of choosing `duration`. All of it is simulated.

Seeded visitors call until they are refused, under the emulator's quota rule, on a virtual clock. Each way
meets the same calls in the same order for each visitor, and starts with no history.
"""

from __future__ import annotations

import random
import sys
from collections import deque
from typing import Any, NamedTuple

from gpu_dash.core import quota
from gpu_dash.durations import features
from gpu_dash.durations.bounds import MIN_CALLS
from gpu_dash.durations.learner import WINDOW, Forecast, Learner
from gpu_dash.history import StoredCall
from gpu_dash.insights.advice import reservations

from . import workloads
from .workloads import Workload

SCALE = 1.5
DEFAULT_S = round(quota.PLATFORM_DURATION_S * SCALE)
_COLD_SHARE = 0.25
_OVERHEAD_S = 0.1
"""Held, but in no record: the messages to and from the scheduler."""
_FIRST_VISITORS = 15
_BLANK = StoredCall._make([None] * len(StoredCall._fields))


class Default:
    def __init__(self) -> None:
        self.calls: deque[StoredCall] = deque(maxlen=WINDOW)

    def ask(self, arguments: dict[str, Any], true_s: float) -> float:
        return DEFAULT_S

    def note(self, call: StoredCall) -> None:
        self.calls.appendleft(call)


class Foresight(Default):
    def ask(self, arguments: dict[str, Any], true_s: float) -> float:
        return true_s


class Advised(Default):
    """An owner who reads the advice after 30 calls and then every 200, and pastes what it says."""

    def __init__(self) -> None:
        super().__init__()
        self._requested_s, self._until_read = DEFAULT_S, MIN_CALLS

    def ask(self, arguments: dict[str, Any], true_s: float) -> float:
        return self._requested_s

    def note(self, call: StoredCall) -> None:
        super().note(call)
        self._until_read -= 1
        if not self._until_read:
            self._until_read = 200
            if duration := reservations.better_duration(list(self.calls), self._requested_s, SCALE, None):
                self._requested_s = round(duration * SCALE)


class Auto(Default):
    def __init__(self) -> None:
        super().__init__()
        self.learner, self._forecast = Learner(), Forecast("")

    def ask(self, arguments: dict[str, Any], true_s: float) -> float:
        self._forecast = self.learner.forecast(features.extract(arguments), None)
        return round((self._forecast.duration_s(SCALE, None) or quota.PLATFORM_DURATION_S) * SCALE)

    def note(self, call: StoredCall) -> None:
        super().note(call._replace(figures=self._forecast.features_json))
        self.learner.note(call, self._forecast.predicted_s)
        if self.learner.is_due:
            self.learner.refit(lambda: list(self.calls))


WAYS = {"default": Default, "advised": Advised, "auto": Auto, "foresight": Foresight}


class Result(NamedTuple):
    runs: float
    """Completed, for each visitor."""
    cut_share: float
    requested_per_held: float
    held_s: float
    early_runs: float
    """For each of the first visitors, who meet it while it learns."""


def replay(workload: Workload, way: Default, visitors: int, seed: int = 0) -> Result:
    now = requested = held = 0.0
    completed = cut = early = 0
    for visitor in range(visitors):
        chance, balance = random.Random(f"{seed} {visitor}"), quota.Quota(quota.TIERS["anonymous"])
        is_cold = True
        while True:
            arguments, run_s = workload.draw(chance, visitor / visitors)
            is_cold |= chance.random() < _COLD_SHARE
            startup_s, warm_up_s = 1.8 * chance.lognormvariate(0, 0.2) * is_cold, 0.3 * is_cold
            true_s = startup_s + warm_up_s + run_s + _OVERHEAD_S
            if not balance.allows(requested_s := way.ask(arguments, true_s), now):
                break
            held_s = min(true_s, requested_s)
            balance.charge(held_s, now)
            way.note(_stored(requested_s, startup_s, held_s, is_cut := true_s > requested_s))
            now, requested, held = now + held_s, requested + requested_s, held + held_s
            completed, cut, is_cold = completed + (not is_cut), cut + is_cut, is_cut
        early = completed if visitor < _FIRST_VISITORS else early
    calls = completed + cut
    return Result(completed / visitors, cut / calls, requested / held, held / calls, early / _FIRST_VISITORS)


def _stored(requested_s: float, startup_s: float, held_s: float, is_cut: bool) -> StoredCall:
    call = _BLANK._replace(outcome="reservation_exceeded" if is_cut else "ok", requested_s=int(requested_s))
    run_s = held_s - startup_s - _OVERHEAD_S
    return call._replace(cold=startup_s > 0, startup_s=startup_s, run_s=run_s) if run_s > 0 else call


def compare(name: str, workload: Workload, visitors: int, seeds: int) -> None:
    each = {way: [replay(workload, make(), visitors, s) for s in range(seeds)] for way, make in WAYS.items()}
    means = {
        way: Result(*(sum(column) / seeds for column in zip(*rs, strict=True))) for way, rs in each.items()
    }
    print(f"{name}: a call holds its GPU for {means['foresight'].held_s:.1f} s")
    for way, mean in means.items():
        print(
            f"  {way:9} {mean.runs:4.1f} runs, {mean.runs / means['default'].runs:.2f} x the default, "
            f"{mean.runs / means['foresight'].runs:4.0%} of foresight; cut short {mean.cut_share:.2%} "
            f"(worst seed {max(result.cut_share for result in each[way]):.2%}); "
            f"requested {mean.requested_per_held:.2f} x held; "
            f"the first {_FIRST_VISITORS} visitors {mean.early_runs:.1f} runs",
            flush=True,
        )


if __name__ == "__main__":
    for title in sys.argv[1:] or [*workloads.MADE_UP, "render"]:
        compare(title, workloads.MADE_UP.get(title) or workloads.render(WINDOW + 100), visitors=300, seeds=5)
