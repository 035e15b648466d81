"""Seeded stress runs. The tests run short forms; `make stress` runs the long ones.

Under `gpu-dash emulate`, calls go to ZeroGPU's workers whatever `isolate` says.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import gc
import json
import logging
import os
import random
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from unittest import mock
from urllib.request import urlopen

import psutil

from gpu_dash import GPUResourceManager, Settings, TimeLimitExceeded, zerogpu_decorator
from gpu_dash.core import environment
from gpu_dash.limits import watchdog
from gpu_dash.runners import thread_pool

MB = 2**20
MOST_GROWTH_MB = 20


@contextlib.contextmanager
def scratch_manager(enable_gpu: bool = False, **settings: object) -> Iterator[GPUResourceManager]:
    """With history on, in a folder of its own. Everything must have come back by the end."""
    with tempfile.TemporaryDirectory() as home, open(os.devnull, "w") as nowhere:
        not_the_demos = {"normal_memory_mb": None, "max_concurrent": None}
        own = Settings(home=home, **not_the_demos | settings)
        manager = GPUResourceManager(enable_gpu or environment.is_emulated(), settings=own)
        log, handler = logging.getLogger("gpu_dash"), logging.StreamHandler(nowhere)
        try:
            with mock.patch.multiple(log, handlers=[handler], propagate=False):
                yield manager
            wait_until(lambda: not manager._engine.calls(), "a slot was leaked")
            wait_until(lambda: gpus_held() == 0, "a GPU is still held")
        finally:
            manager._engine.history.close()


def gpus_held() -> int:
    if not environment.is_emulated():
        return 0
    with urlopen(os.environ["SPACES_ZERO_DEVICE_API_URL"] + "/state") as response:
        return int(json.load(response)["held"])


def wait_until(condition: Callable[[], object], complaint: object, timeout_s: float = 20) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, complaint() if callable(complaint) else complaint
        time.sleep(0.002)


def stored_outcomes(manager: GPUResourceManager) -> dict[str, int]:
    return dict(manager._engine.history.store().query("SELECT outcome, count(*) FROM calls GROUP BY 1"))


def spin_for(seconds: float, logs: bool = False) -> None:
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        if logs:
            logging.getLogger("gpu_dash").warning("still here")


def deadlines(calls: int, seed: int = 0, threads: int = 8) -> dict[str, int]:
    """Calls that end just as they are interrupted. A late interrupt would land in the next call."""
    crashes: list[object] = []
    interval = sys.getswitchinterval()
    with (
        scratch_manager(max_concurrent=threads) as manager,
        mock.patch.object(watchdog, "TICK_S", 0.0005),  # Twenty times as many chances to lose the race.
        mock.patch.object(threading, "excepthook", crashes.append),
    ):
        racing = zerogpu_decorator(spin_for, time_limit=0.001, manager=manager)
        innocent = zerogpu_decorator(spin_for, manager=manager)

        def caller(number: int) -> collections.Counter[str]:
            chance, seen = random.Random(f"{seed} {number}"), collections.Counter[str]()
            for _ in range(calls // threads):
                try:
                    racing(chance.uniform(0.0005, 0.002), logs=chance.random() < 0.3)
                    seen["ok"] += 1
                except TimeLimitExceeded:
                    seen["time_limit"] += 1
                innocent(0.0001, logs=True)
                seen["ok"] += 1
            return seen

        sys.setswitchinterval(1e-5)
        try:
            with ThreadPoolExecutor(threads) as callers:
                seen = sum(callers.map(caller, range(threads)), collections.Counter[str]())
        finally:
            sys.setswitchinterval(interval)
        assert not crashes, crashes
        assert stored_outcomes(manager) == seen, "a record was lost"
    return {"interrupted": seen["time_limit"], "in time": calls - seen["time_limit"]}


def kills(calls: int, seed: int = 0, threads: int = 2) -> dict[str, int]:
    """Workers are killed at random moments, most of which fall while they send 8 MB items."""
    item, done, me = bytes(8 * MB), threading.Event(), psutil.Process()
    bystanders = set(me.children())

    def items(count: int) -> Iterator[bytes]:
        yield from [item] * count

    def killer() -> None:
        chance = random.Random(seed)
        while not done.wait(chance.uniform(0, 0.5)):
            with contextlib.suppress(psutil.Error, IndexError):
                chance.choice([child for child in me.children() if child not in bystanders]).kill()

    with scratch_manager() as manager, ThreadPoolExecutor(threads + 1) as helpers:
        stream = zerogpu_decorator(items, isolate=True, manager=manager)
        echo = zerogpu_decorator(lambda value: value, isolate=True, manager=manager)

        def call(number: int) -> None:
            try:
                received = list(stream(4)) if number % 2 else [echo(item)] * 4
            except Exception:
                return  # Its record says why.
            assert received == [item] * 4, "a call that lost its worker passed for a success"

        helpers.submit(killer)
        try:
            list(helpers.map(call, range(calls), timeout=60 + calls))
        finally:
            done.set()
        outcomes = stored_outcomes(manager)
        others = [r for r in manager.recent_calls(calls) if r.outcome not in ("ok", "worker_died")]
        assert set(outcomes) <= {"ok", "worker_died"}, others
        assert sum(outcomes.values()) == calls, "a record was lost"
    return outcomes


class Held(NamedTuple):
    threads: int
    descriptors: int
    children: int

    @classmethod
    def now(cls) -> Held:
        gc.collect()
        me = psutil.Process()
        return cls(threading.active_count(), me.num_fds(), len(me.children()))


class Payload:
    def __init__(self) -> None:
        self.data = b"x" * 10_000


def leaks(calls: int, closures: bool, isolate: bool) -> dict[str, float]:
    """Return the growth of RSS. Closures must be freed, and threads, descriptors and children must end."""
    me, captured = psutil.Process(), weakref.WeakSet[Payload]()
    earlier = {*me.children(), *threading.enumerate()}

    def is_idle() -> bool:
        callers = [thread for thread in threading.enumerate() if thread.name == "gpu-dash-call"]
        return {*me.children(), *callers} <= earlier

    with scratch_manager() as manager, mock.patch.object(thread_pool, "IDLE_S", 0.05):
        decorate = zerogpu_decorator(isolate=isolate, time_limit=30, memory_mb=512, manager=manager)

        def run(count: int) -> float:
            same = decorate(lambda number: number)
            for number in range(count):
                captured.add(held := Payload())
                function = decorate(lambda number, held=held: number) if closures else same
                assert function(number) == number
            return psutil.Process().memory_info().rss / MB

        run(2)
        manager._engine.history.store()  # Its files count as idle, however late its thread opens them.
        wait_until(is_idle, "a worker or a thread outlives its function")
        idle = Held.now()
        early_mb = run(calls // 10)
        late_mb = run(calls - calls // 10)
        wait_until(
            lambda: all(now <= before for now, before in zip(Held.now(), idle, strict=True)),
            lambda: f"{Held.now()}, up from {idle}",
        )
        wait_until(lambda: not captured, lambda: f"{len(captured)} closures are kept alive")
    return {"RSS growth in MB": round(late_mb - early_mb, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed

    def report(name: str, run: Callable[..., object], *arguments: object) -> None:
        with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):  # The client's chatter.
            result = run(*arguments)
        print(f"{name}: {result}", flush=True)
        if isinstance(result, dict) and result.get("RSS growth in MB", 0) > MOST_GROWTH_MB:
            sys.exit(f"RSS grew by more than {MOST_GROWTH_MB} MB.")

    runners = (
        {"ZeroGPU (emulated)": True} if environment.is_emulated() else {"thread": False, "process": True}
    )
    for runner, isolate in runners.items():
        if isolate:
            report(f"{runner}, 1,000 calls with workers killed", kills, 1000, seed)
        else:
            report(f"{runner}, 20,000 calls at their deadline", deadlines, 20_000, seed)
        report(f"{runner}, 100,000 calls", leaks, 100_000, False, isolate)
        report(f"{runner}, 10,000 closures", leaks, 10_000, True, isolate)


if __name__ == "__main__":
    main()
