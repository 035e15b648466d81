"""What ends a worker, and what ends with it: `isolate=True` here, and ZeroGPU's under the emulator."""

import dataclasses
import importlib
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import gradio as gr
import pytest
from support.processes import alive
from support.waiting import eventually, everything_comes_back, outcomes

from gpu_dash import GPUDashError, TimeLimitExceeded, zerogpu_decorator
from gpu_dash.core import environment
from gpu_dash.runners.workers import cuda_health

pytestmark = pytest.mark.everywhere

STICKY = "CUDA error: device-side assert triggered"
both_shapes = pytest.mark.parametrize("streams", [False, True], ids=["plain", "stream"])


def in_worker(function, streams=False, **options):
    """Decorate `function`. If it `streams`, its result is the one item of a stream."""
    if not streams:
        return zerogpu_decorator(function, isolate=True, name="work", **options)

    def items(*args, gpu_context):
        yield function(*args, gpu_context=gpu_context)

    stream = zerogpu_decorator(items, isolate=True, name="work", **options)
    return lambda *args: list(stream(*args)).pop()


@both_shapes
@pytest.mark.parametrize(("message", "is_retired"), [(STICKY, True), ("CUDA error: out of memory", False)])
def test_a_lasting_cuda_error_that_was_caught_retires_the_worker(manager, streams, message, is_retired):
    def work(is_bad, gpu_context):
        if is_bad:
            gpu_context.mark_failed(message)
        return os.getpid(), "a long result" * 1000

    work = in_worker(work, streams)
    (first, text), (second, _), (third, _) = work(True), work(False), work(False)

    assert text == "a long result" * 1000
    assert (first != second, second) == (is_retired, third)
    assert outcomes(manager) == ["error", "ok", "ok"]
    eventually(lambda: alive(first) != is_retired)
    everything_comes_back(manager)


@both_shapes
@pytest.mark.parametrize("raises", [False, True])
def test_a_context_that_broke_in_silence_retires_the_worker(manager, monkeypatch, streams, raises):
    broken = []

    def query():
        if broken:
            raise RuntimeError(STICKY)

    torch = SimpleNamespace(cuda=SimpleNamespace(current_stream=lambda device: SimpleNamespace(query=query)))
    monkeypatch.setattr(cuda_health, "cuda", SimpleNamespace(initialised_torch=lambda: torch))

    def work(is_bad, gpu_context):
        if is_bad:
            broken.append(True)
            if raises:
                raise gr.Error("Try again")
        return len(broken)

    work = in_worker(work, streams)
    assert work(False) == 0
    if raises:
        with pytest.raises(gr.Error, match="Try again"):
            work(True)
    else:
        assert work(True) == 1

    assert work(False) == 0
    assert outcomes(manager) == ["ok", "error" if raises else "ok", "ok"]
    assert [record.cold for record in manager.recent_calls()] == [True, False, True]


@pytest.mark.parametrize(
    "library", ["random", "numpy.random", pytest.param("torch", marks=pytest.mark.torch)]
)
def test_cold_workers_draw_different_random_numbers(manager, library):
    module = importlib.import_module(library)
    draw = (lambda: module.rand(1).item()) if library == "torch" else (lambda: module.random())

    assert len({in_worker(draw)() for _ in range(3)}) == 3


@pytest.mark.torch
def test_a_worker_is_seeded_once_and_its_gpus_too(manager, monkeypatch):
    import torch

    seeds = []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: False)
    first, second = in_worker(lambda: seeds), in_worker(lambda: seeds)

    (seed,) = first()
    assert first() == [seed] != second()


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


@dataclasses.dataclass(frozen=True)
class FrozenToast(gr.Error):
    message: str


class Unreadable(Exception):
    def __str__(self):
        raise ValueError("no text")


class Unformattable(Exception):
    def __getattr__(self, name):
        raise KeyError(name)


class ExitsWhenPickled(gr.Error):
    def __reduce__(self):
        raise SystemExit(1)


class BecomesText(gr.Error):
    def __reduce__(self):
        return str, (str(self),)


@both_shapes
@pytest.mark.timeout(30)
@pytest.mark.parametrize(
    "kind", [Frozen, FrozenToast, Unreadable, Unformattable, ExitsWhenPickled, BecomesText]
)
def test_an_odd_exception_reaches_its_caller_and_its_record(manager, kind, streams):
    def fail(gpu_context):
        raise kind("why")

    with pytest.raises(gr.Error if environment.is_emulated() else kind) as caught:
        in_worker(fail, streams)()

    (record,) = manager.recent_calls()
    assert (record.outcome, record.error_type) == ("error", kind.__name__)
    if issubclass(kind, gr.Error):
        assert caught.value.message == "why"
    elif environment.is_emulated():
        assert caught.value.message == kind.__name__
    everything_comes_back(manager)


class ExitsWhenLoaded:
    def __reduce__(self):
        return sys.exit, (1,)


@both_shapes
@pytest.mark.timeout(30)
@pytest.mark.parametrize("kind", [ExitsWhenPickled, ExitsWhenLoaded])
def test_a_result_that_exits_as_it_crosses_is_named(manager, kind, streams):
    with pytest.raises(GPUDashError, match="The result"):
        in_worker(lambda gpu_context: kind(), streams)()

    assert outcomes(manager) == ["unpicklable"]
    everything_comes_back(manager)


@both_shapes
@pytest.mark.timeout(30)
def test_a_fault_in_explaining_an_error_still_ends_the_call(manager, monkeypatch, streams):
    explain = "zerogpu_failures.explain" if environment.is_emulated() else "process._explain"
    monkeypatch.setattr(f"gpu_dash.runners.{explain}", lambda *args: [][0])

    with pytest.raises(IndexError):
        in_worker(lambda gpu_context: 1 / 0, streams)()

    assert [record.error_type for record in manager.recent_calls()] == ["ZeroDivisionError"]
    everything_comes_back(manager)


def start_programs():
    """Start a program and a child of it, in a session of their own, and note their ids."""
    command = ["sh", "-c", "sleep 60 & echo $$ $!; wait"]
    program = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
    Path("pids").write_bytes(program.stdout.readline())


def the_programs_end():
    pids = [int(pid) for pid in Path("pids").read_text().split()]
    return len(pids) == 2 and eventually(lambda: not any(map(alive, pids)), timeout=5)


@pytest.mark.parametrize("pause_s", [0.01, 60], ids=["interrupted", "killed"])
def test_a_workers_programs_and_their_children_end_with_it(manager, clock, pause_s):
    def work():
        start_programs()
        Path("ready").touch()
        while True:
            time.sleep(pause_s)

    with clock.skipping(1, once=Path("ready").exists), pytest.raises(TimeLimitExceeded):
        in_worker(work, time_limit=1)()

    assert the_programs_end()
