"""What the VRAM limits cost, and how soon they act. It needs a GPU, or the stand-in for the first part."""

from __future__ import annotations

import argparse
import contextlib
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

from gpu_dash import GPUResourceManager, MemoryLimitExceeded, zerogpu_decorator

from .stress import MB, scratch_manager

_ROUNDS = 30
_WEIGHT_BLOCKS = 2000


def tensor(megabytes: float) -> Any:
    return torch.empty(int(megabytes * MB), dtype=torch.uint8, device="cuda")


@contextlib.contextmanager
def beside_another_call(manager: GPUResourceManager, work: Callable[[], object]) -> Iterator[None]:
    started, done = threading.Event(), threading.Event()

    def other() -> None:
        started.set()
        while not done.wait(0.005):
            work()

    with ThreadPoolExecutor(1) as caller:
        result = caller.submit(zerogpu_decorator(other, memory_mb=2000, time_limit=600, manager=manager))
        started.wait()
        try:
            yield
        finally:
            done.set()
        result.result()


def time_to_stop(manager: GPUResourceManager) -> None:
    """From the allocation that passes the limit to the call's record, beside a call that keeps allocating."""
    weights = [tensor(0.5) for _ in range(_WEIGHT_BLOCKS)]
    taken_at = 0.0

    @zerogpu_decorator(memory_mb=2000, manager=manager)
    def greedy(step_s: float) -> None:
        nonlocal taken_at
        time.sleep(0.05)
        held, taken_at = tensor(3500), time.time()
        for _ in range(round(0.3 / step_s)):
            time.sleep(step_s)
        del held

    for name, step_s in (("computes", 0.001), ("waits in one long step", 0.3)):
        times_ms = []
        with beside_another_call(manager, partial(tensor, 1000)):
            for _ in range(_ROUNDS):
                with contextlib.suppress(MemoryLimitExceeded):
                    greedy(step_s)
                record = manager.recent_calls(1)[0]
                assert record.outcome == "memory_limit" and record.peak_memory_mb == 3500, record
                times_ms.append(1000 * (record.started_at + record.wait_s + record.run_s - taken_at))
        print(
            f"Stopping a call that {name}, among {len(weights):,} blocks: "
            f"median {statistics.median(times_ms):.0f} ms, worst {max(times_ms):.0f} ms"
        )


def recording_cost(manager: GPUResourceManager) -> None:
    """What the profile's recording of stacks adds to one allocation, 40 frames deep, as in a model."""
    like = torch.empty(1000, device="cuda")

    def allocate(depth: int = 40) -> float:
        if depth:
            return allocate(depth - 1)
        began = time.thread_time()
        for _ in range(20_000):
            torch.empty_like(like)
        return (time.thread_time() - began) / 20_000 * 1e6

    profiled = zerogpu_decorator(allocate, manager=manager)
    pairs = [(profiled(), allocate()) for _ in range(15)]
    ours, bare = (statistics.median(side) for side in zip(*pairs, strict=True))
    print(f"One allocation in a profiled call: {ours - bare:.1f} µs more ({ours:.1f} against {bare:.1f} µs)")


def cost(manager: GPUResourceManager, name: str, work: Callable[[], object]) -> None:
    """The time of one call, undecorated and decorated, taking turns."""
    plain = zerogpu_decorator(work, manager=manager)
    limited = zerogpu_decorator(work, memory_mb=8000, manager=manager)
    times: dict[str, list[float]] = {}
    peaks: dict[str, list[float]] = {}

    def measure(kind: str, call: Callable[[], object]) -> None:
        began = time.perf_counter()
        call()
        times.setdefault(kind, []).append(time.perf_counter() - began)
        peaks.setdefault(kind, []).append(manager.recent_calls(1)[0].peak_memory_mb or 0)

    limited()
    for _ in range(_ROUNDS // 3):
        measure("bare", work)
        measure("with no memory limit", plain)
        measure("with a memory limit", limited)
        with beside_another_call(manager, int):
            measure("beside another call", limited)
    bare_s = statistics.median(times.pop("bare"))
    ratios = ", ".join(f"{statistics.median(each) / bare_s:.2f} x {kind}" for kind, each in times.items())
    exact, sampled = (
        statistics.median(peaks[kind]) for kind in ("with a memory limit", "beside another call")
    )
    print(f"{name} ({1000 * bare_s:.0f} ms): {ratios}. Peak {exact:.0f} MB, and {sampled:.0f} MB as sampled")


def costs(manager: GPUResourceManager) -> None:
    import transformers

    with torch.device("cuda"):
        sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
        llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(pad_token_id=0, **sizes)).half().eval()
        resnet = transformers.ResNetModel(transformers.ResNetConfig()).eval()
        prompt, images = torch.randint(3, 100, (4, 256)), torch.randn(32, 3, 224, 224)
    with torch.no_grad():
        tokens = {"max_new_tokens": 32, "min_new_tokens": 32}
        cost(manager, "32 tokens of a 1B Llama", lambda: llama.generate(prompt, **tokens).cpu())
        cost(manager, "32 images through ResNet-50", lambda: resnet(images).pooler_output.cpu())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-kernels", action="store_true", help="leave out the part that runs models")
    no_kernels = parser.parse_args().no_kernels
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    with scratch_manager(enable_gpu=True) as manager:
        time_to_stop(manager)
        recording_cost(manager)
        if not no_kernels:
            costs(manager)


if __name__ == "__main__":
    main()
