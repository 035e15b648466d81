"""`check`, `fallback`, and what is left of the decorator under GPU_DASH_DISABLE."""

import asyncio
import contextlib
import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gradio as gr
import pytest
from support.shapes import blocks
from support.visitor import Visit
from support.waiting import eventually, everything_comes_back, outcomes, scheduler_state, states
from support.work import spin

from gpu_dash import (
    GPUResourceManager,
    Settings,
    SettingsError,
    TimeLimitExceeded,
    current_context,
    zerogpu_decorator,
)
from gpu_dash.core import environment

pytestmark = pytest.mark.everywhere


def not_empty(text):
    if not text:
        raise gr.Error("Say something.")


def test_check_rejects_before_any_gpu_is_asked_for(manager, decorate, runner):
    echo = decorate(lambda text, gpu_context: text, check=not_empty)
    requests = runner == "zerogpu" and scheduler_state()["requests"]

    with pytest.raises(gr.Error, match="Say something"):
        echo("")

    assert runner != "zerogpu" or scheduler_state()["requests"] == requests
    assert echo(text="hi") == "hi"
    assert outcomes(manager) == ["rejected", "ok"]
    assert manager.recent_calls()[1].run_s is manager.recent_calls()[1].device is None


async def awaited():
    pass


def stream():
    yield


@pytest.mark.parametrize(
    "option", [{"check": 1}, {"check": awaited}, {"check": stream}, {"fallback": "cpu"}, {"fallback": stream}]
)
def test_a_check_or_fallback_that_cannot_work_is_refused_by_name(option):
    with pytest.raises(SettingsError, match=f"^{next(iter(option))} must"):
        zerogpu_decorator(len, **option)


@pytest.fixture(params=["busy", "quota_exceeded", "no_gpu"] if environment.is_emulated() else ["busy"])
def refusal(request):
    """A reason, a manager, and a decorator whose calls are refused for that reason."""
    reason = request.param
    settings = Settings(max_concurrent=1 if reason == "busy" else None, max_wait_s=0.05)
    manager = GPUResourceManager(environment.is_emulated(), settings=settings)
    holders = {"busy": 1, "no_gpu": 2}.get(reason, 0)
    hold = zerogpu_decorator(lambda: eventually(Path("done").exists, 60), manager=manager)

    def decorate(function, **options):
        duration = 4000 if reason == "quota_exceeded" else None
        return zerogpu_decorator(function, manager=manager, duration=duration, **options)

    with ThreadPoolExecutor(2) as callers:
        for _ in range(holders):
            callers.submit(hold)
        eventually(lambda: states(manager) == ["running"] * holders)
        try:
            yield reason, manager, decorate
        finally:
            Path("done").touch()
    everything_comes_back(manager)


def on_gpu(text):
    return "gpu"


def on_cpu(text, gpu_context):
    return f"{text} on {gpu_context.device}"


def test_the_fallback_runs_on_the_cpu_in_one_record_and_the_visitor_is_told(refusal, launch):
    reason, manager, decorate = refusal

    seen = Visit(launch(blocks(decorate(on_gpu, fallback=on_cpu))), "run", "hi").seen()

    assert seen["result"] == ["hi on cpu"]
    assert seen["toasts"][-1][:2] == ("warning", "Running on the CPU")
    assert seen["toasts"][-1][2].endswith(f"runs on the CPU. (call {manager.recent_calls()[0].id[:8]})")
    (record,) = manager.recent_calls()
    assert (record.outcome, record.fallback_reason, record.device, record.cold) == ("ok", reason, "cpu", None)


@pytest.mark.parametrize(
    "refusal", ["quota_exceeded" if environment.is_emulated() else "busy"], indirect=True
)
def test_a_fallback_has_the_same_limits_and_may_be_of_another_shape(refusal):
    reason, manager, decorate = refusal

    def letters(text):
        yield from text

    async def async_letters(text):
        for letter in text:
            yield letter

    async def collect(items):
        return [item async for item in items]

    assert list(decorate(letters, fallback=on_cpu)("hi")) == ["hi on cpu"]
    assert list(decorate(letters, fallback=async_letters)("hi")) == ["h", "i"]
    assert asyncio.run(collect(decorate(async_letters, fallback=letters)("hi"))) == ["h", "i"]
    assert asyncio.run(decorate(awaited, fallback=lambda: "plain")()) == "plain"
    assert list(decorate(letters, fallback=lambda text: letters(text))("hi")) == ["h", "i"]
    assert list(decorate(letters, fallback=lambda text: async_letters(text))("hi")) == ["h", "i"]
    assert decorate(on_gpu, fallback=lambda text: asyncio.sleep(0, text))("hi") == "hi"
    with pytest.raises(SettingsError, match="not a generator"):
        decorate(on_gpu, fallback=lambda text: letters(text))("hi")
    with pytest.raises(TimeLimitExceeded):
        decorate(awaited.__call__, fallback=spin, time_limit=0.1)()

    assert outcomes(manager) == ["ok"] * 7 + ["error", "time_limit"]
    assert {record.fallback_reason for record in manager.recent_calls()} == {reason}


def test_a_call_that_got_its_gpu_never_falls_back(manager, decorate):
    def fail():
        raise gr.Error("No GPU was available", title="ZeroGPU quota exceeded")

    with pytest.raises(gr.Error):
        decorate(fail, fallback=lambda: "cpu")()

    assert (outcomes(manager), manager.recent_calls()[0].fallback_reason) == (["error"], None)


@pytest.fixture
def disabled(monkeypatch):
    monkeypatch.setenv("GPU_DASH_DISABLE", "1")
    monkeypatch.setenv("GPU_DASH_NORMAL_MEMORY_MB", "1")
    return GPUResourceManager(environment.is_emulated())


def test_disabled_there_are_no_limits_and_no_records_but_the_context_and_check_work(disabled, tmp_path):
    @zerogpu_decorator(manager=disabled, time_limit=0.01, memory_mb=2, check=not_empty, isolate=True)
    def slow(text, gpu_context):
        held = b"x" * 2**26
        threading.Event().wait(0.1)
        assert current_context() is gpu_context and gpu_context._spec.time_limit == math.inf and held
        assert (gpu_context.remaining_time == math.inf) != environment.is_emulated()  # A reservation ends.
        return os.getpid(), threading.get_ident()

    assert (slow("hi") == (os.getpid(), threading.get_ident())) != environment.is_emulated()
    with pytest.raises(gr.Error, match="Say something"):
        slow("")
    assert disabled.recent_calls() == [] and not (tmp_path / "home").exists()


def test_disabled_a_stream_still_has_its_context_and_sees_that_it_is_closed(disabled):
    @zerogpu_decorator(manager=disabled)
    def ticks(gpu_context):
        try:
            while True:
                yield current_context() is gpu_context
        finally:
            Path("seen").write_text(str(gpu_context.cancelled))

    with contextlib.closing(ticks()) as items:
        assert next(items) and next(items) and current_context() is None
    eventually(lambda: Path("seen").exists() and Path("seen").read_text() == "True")


@pytest.mark.zerogpu
def test_disabled_the_fallback_still_runs(disabled):
    assert zerogpu_decorator(on_gpu, manager=disabled, duration=4000, fallback=on_cpu)("hi") == "hi on cpu"


def test_disabled_helper_threads_see_that_the_call_raised():
    contexts = []

    @zerogpu_decorator(manager=GPUResourceManager(False, settings=Settings(disable=True)))
    def fail(gpu_context):
        contexts.append(gpu_context)
        raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert contexts[0].cancelled


@pytest.mark.parametrize("option", ["check", "fallback"])
def test_one_that_cannot_take_the_arguments_is_refused_at_decoration(option):
    for fitting in (lambda a, b, gpu_context: 0, lambda *args: 0, lambda a, b, c=0, d=0: 0):
        zerogpu_decorator(lambda self, text, steps=1: 0, **{option: fitting})
    for unfit in (lambda text: 0, lambda a, b, c, d: 0):
        with pytest.raises(SettingsError, match=f"{option} must take the same arguments"):
            zerogpu_decorator(lambda self, text, steps=1: 0, **{option: unfit})
