"""What the profiler costs, beside pyinstrument in the same run, and how close its figures are to the truth.

The wall clock is too noisy to show a cost of 1 %. So the profiler's cost is the CPU time of its own thread,
which includes waking up, plus what the history thread spends on the profile. pyinstrument runs on the
function's own thread, so its cost is the extra CPU time of that thread.
"""

from __future__ import annotations

import ctypes
import statistics
import threading
import time
from collections.abc import Callable
from functools import partial

import pyinstrument
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from gpu_dash import GPUResourceManager, zerogpu_decorator
from gpu_dash.history.details import table
from gpu_dash.insights.explain.lines import time_by_line
from gpu_dash.profiling import sampler

from .speed import say
from .stress import scratch_manager

_CALL_S = 2.0
_ROUNDS = 5
_ACCURACY_CALLS = 10


def generating(seconds: float) -> Callable[[], object]:
    """Return a function that generates with a small Llama, whose time goes mostly to Python, as on a GPU."""
    torch.set_num_threads(1)
    shape = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 12, "num_attention_heads": 4}
    model, prompt = LlamaForCausalLM(LlamaConfig(vocab_size=1000, **shape)).eval(), torch.ones(1, 16).long()

    def generate(tokens: int) -> None:
        for _ in range(tokens // 50):
            model.generate(prompt, max_new_tokens=50, min_new_tokens=50, pad_token_id=0)

    generate(50)
    began = time.perf_counter()
    generate(100)
    tokens = round(100 * seconds / (time.perf_counter() - began))
    return lambda: generate(max(50, tokens))


def looping(seconds: float) -> Callable[[], object]:
    """Return a function that keeps changing lines of the app's own, which makes the sampler work hardest."""
    torch.set_num_threads(1)
    x = torch.rand(256, 256)

    def loop(steps: int) -> None:
        for _ in range(steps):
            y = x @ x
            y = y.sin().exp()

    steps = round(500 * seconds / cpu_s(lambda: loop(500)))
    return lambda: loop(steps)


def with_sampler_cpu(work: Callable[[], object]) -> Callable[[], float]:
    """Return a function that does the work, and returns the share of a core that the sampler used."""

    def run() -> float:
        (thread,) = (each for each in threading.enumerate() if each.name == sampler.THREAD_NAME)
        clock = time.pthread_getcpuclockid(thread.ident)
        began, began_cpu = time.perf_counter(), time.clock_gettime(clock)
        work()
        return (time.clock_gettime(clock) - began_cpu) / (time.perf_counter() - began)

    return run


def storing_s(manager: GPUResourceManager) -> float:
    """Return the CPU time that it takes to store the profile of the latest call."""
    history, record = manager._engine.history, manager.recent_calls(1)[0]
    profile = table.by_id(history.store(), [record.id])[0].read_profile()
    began = time.thread_time()
    history.details.add(record, profile, None)
    history.details.write(history.local.store())
    return time.thread_time() - began


def cpu_s(work: Callable[[], object]) -> float:
    began = time.thread_time()
    work()
    return time.thread_time() - began


def cost(
    manager: GPUResourceManager, workload: Callable[[float], Callable[[], object]], seconds: float
) -> None:
    work = workload(seconds)

    def under_pyinstrument() -> None:
        with pyinstrument.Profiler():
            work()

    runners = {
        "thread": zerogpu_decorator(with_sampler_cpu(work), manager=manager),
        "isolate=True": zerogpu_decorator(with_sampler_cpu(work), manager=manager, isolate=True),
    }
    ours: dict[str, list[float]] = {name: [] for name in runners}
    theirs = []
    for _ in range(_ROUNDS):
        for name, function in runners.items():
            ours[name].append(function() + storing_s(manager) / manager.recent_calls(1)[0].run_s)
        theirs.append(cpu_s(under_pyinstrument) / cpu_s(work) - 1)
    other = statistics.median(theirs)
    for name, shares in ours.items():
        share = statistics.median(shares)
        say(
            f"Cost, {workload.__name__} for {seconds:g} s, {name}: {share:.2%} (worst {max(shares):.2%}), "
            f"{share / other:.3f} x pyinstrument's {other:.0%}"
        )


def alternate(step_s: float) -> float:
    """Compute in Python on one line and sleep on another, in turns. Return the first line's true share."""
    began, computed_s = time.perf_counter(), 0.0
    while (now := time.perf_counter()) < began + _CALL_S:
        while time.perf_counter() < now + 0.6 * step_s: pass  # The measured line.  # noqa: E701 # fmt: skip
        computed_s += time.perf_counter() - now
        time.sleep(0.4 * step_s)
    return computed_s / (time.perf_counter() - began)


def keep_the_gil() -> float:
    """Spend most of the time in C code that keeps the GIL, and then sleep. Return that line's true share."""
    began = time.perf_counter()
    ctypes.PyDLL(None).usleep(round(0.6e6 * _CALL_S))  # The measured line.
    held_s = time.perf_counter() - began
    time.sleep(0.4 * _CALL_S)
    return held_s / (time.perf_counter() - began)


def accuracy(manager: GPUResourceManager) -> None:
    cases = {f"Two lines in turns of {ms} ms": partial(alternate, ms / 1000) for ms in (2000, 200, 20, 4)}
    for name, work in (cases | {"A line that keeps the GIL": keep_the_gil}).items():
        function, errors = zerogpu_decorator(work, manager=manager), []
        for _ in range(_ACCURACY_CALLS):
            truth, record = function(), manager.recent_calls(1)[0]
            profile = table.by_id(manager._engine.history.store(), [record.id])[0].read_profile()
            seen_s = sum(
                line.seconds for line in time_by_line([profile]) if "The measured line" in line.frame.source
            )
            errors.append(100 * (seen_s / record.run_s - truth))
        say(
            f"{name}: {statistics.median(map(abs, errors)):.1f} points off, "
            f"worst {max(map(abs, errors)):.1f}; {profile.samples} samples"
        )


if __name__ == "__main__":
    with scratch_manager() as shared:
        accuracy(shared)
        for workload, call_s in ((generating, _CALL_S), (generating, 10), (looping, _CALL_S), (looping, 10)):
            cost(shared, workload, call_s)
