"""What the decorator costs, as ratios within one run. The two sides of each ratio take turns."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator

from gpu_dash import GPUResourceManager, TimeLimitExceeded, zerogpu_decorator
from gpu_dash.core import environment

from . import quota, workloads
from .stress import scratch_manager, spin_for, wait_until

_LIMIT_S = 0.1
_ITEMS = 2000


def nothing() -> None:
    pass


def hold_the_gil() -> None:
    ctypes.PyDLL(None).sleep(5)


def microseconds(functions: dict[str, Callable[[], object]], calls: int, rounds: int) -> dict[str, float]:
    """The median over rounds of the mean time of a call, so that background work is counted in."""
    times: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(rounds + 1):
        for name, function in functions.items():
            began = time.perf_counter()
            for _ in range(calls):
                function()
            times[name].append((time.perf_counter() - began) / calls * 1e6)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def lateness(manager: GPUResourceManager, work: Callable[[], object], isolate: bool) -> str:
    limited = zerogpu_decorator(work, time_limit=_LIMIT_S, isolate=isolate, manager=manager)
    late_ms = []
    for _ in range(20):
        with contextlib.suppress(TimeLimitExceeded):
            limited()
        released_at, record = time.time(), manager.recent_calls(1)[0]
        assert record.outcome == "time_limit" and record.wait_s is not None
        deadline = record.started_at + record.wait_s + (record.startup_s or 0) + _LIMIT_S
        late_ms.append(1000 * (released_at - deadline))
        wait_until(lambda: not manager._engine.calls(), "a call did not end")
    return f"median {statistics.median(late_ms):.0f} ms, worst {max(late_ms):.0f} ms"


def say(text: str) -> None:
    print(text, file=sys.__stdout__, flush=True)


def predictions(manager: GPUResourceManager) -> None:
    """From a call's arguments to its duration, with a full window of calls learned."""
    for name in ("diffusion", "chat"):
        workload, way = workloads.MADE_UP[name], quota.Auto()
        quota.replay(workload, way, visitors=40)
        chance = random.Random(0)
        inputs = itertools.cycle([workload.draw(chance, 0)[0] for _ in range(100)])
        sides: dict[str, Callable[[], object]] = {
            "prediction": lambda way=way, inputs=inputs: way.ask(next(inputs), 0),
            "call": zerogpu_decorator(nothing, time_limit=30, memory_mb=512, manager=manager),
        }
        took = microseconds(sides, calls=2000, rounds=9)
        one, call = took["prediction"], took["call"]
        say(f"Prediction, {name}: {one / call:.2f} x a no-op ({one:.0f} against {call:.0f} µs)")


def local(manager: GPUResourceManager) -> None:
    from pebble import ProcessPool

    with ProcessPool(1) as pool:
        sides = {
            "pebble": lambda: pool.schedule(nothing, timeout=30).result(),
            "thread": zerogpu_decorator(nothing, time_limit=30, memory_mb=512, manager=manager),
            "process": zerogpu_decorator(
                nothing, time_limit=30, memory_mb=512, manager=manager, isolate=True
            ),
        }
        took = microseconds(sides, calls=3000, rounds=9)
    for runner in ("thread", "process"):
        ratio = took[runner] / took["pebble"]
        say(f"No-op, {runner}: {ratio:.2f} x pebble ({took[runner]:.0f} against {took['pebble']:.0f} µs)")
    predictions(manager)
    say(f"Released after the limit, thread, loop: {lateness(manager, lambda: spin_for(9), False)}")
    say(f"Released after the limit, thread, sleep: {lateness(manager, lambda: time.sleep(0.3), False)}")
    workers("process", manager)


def emulated(manager: GPUResourceManager) -> None:
    import spaces

    # This comes first. At each fork the client lists the machine's sockets, and warm calls leave thousands.
    cold_starts(manager)
    sides = {
        "bare": spaces.GPU(nothing, duration=40),
        "ours": zerogpu_decorator(nothing, time_limit=30, memory_mb=512, manager=manager),
    }
    took = microseconds(sides, calls=50, rounds=41)
    ratio = took["ours"] / took["bare"]
    say(f"Warm call, emulator: {ratio:.2f} x spaces.GPU ({took['ours']:.0f} against {took['bare']:.0f} µs)")
    streaming(manager)
    workers("emulator", manager)


def streaming(manager: GPUResourceManager) -> None:
    """Time the items between a stream's first and last, so that its start and end do not count."""
    import spaces

    def words() -> Iterator[str]:
        for number in range(_ITEMS):
            yield f"word {number}"

    sides = {
        "bare": spaces.GPU(words, duration=40),
        "ours": zerogpu_decorator(words, duration=40, manager=manager),
    }
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(21):
        for name, stream in sides.items():
            arrived = [time.perf_counter() for _ in stream()]
            times[name].append((arrived[-1] - arrived[0]) / (_ITEMS - 1) * 1e6)
    bare, ours = (statistics.median(each[1:]) for each in times.values())
    say(f"One streamed item, emulator: {ours / bare:.2f} x spaces.GPU ({ours:.0f} against {bare:.0f} µs)")


def cold_starts(manager: GPUResourceManager) -> None:
    """Time the first call of a new function, which has to fork a worker."""
    import spaces

    decorators = {"bare": spaces.GPU(duration=40), "ours": zerogpu_decorator(duration=40, manager=manager)}
    times: dict[str, list[float]] = {name: [] for name in decorators}
    for _ in range(31):
        for name, decorate in decorators.items():
            function = decorate(lambda: None)
            time.sleep(0.2)  # The last function's worker is being killed, which would slow this start.
            began = time.perf_counter()
            function()
            times[name].append(1000 * (time.perf_counter() - began))
    bare, ours = (statistics.median(each[1:]) for each in times.values())
    say(f"Added to a cold start, emulator: {ours - bare:.0f} ms ({ours:.0f} against {bare:.0f} ms)")


def workers(runner: str, manager: GPUResourceManager) -> None:
    say(f"Released after the limit, {runner}, loop: {lateness(manager, lambda: spin_for(9), True)}")
    say(f"Released after the limit, {runner}, killed: {lateness(manager, hold_the_gil, True)}")


if __name__ == "__main__":
    # The client prints two lines for each worker.
    with scratch_manager() as shared, open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        (emulated if environment.is_emulated() else local)(shared)
