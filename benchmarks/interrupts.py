"""Time limits that land at random in a real `generate` and in a tqdm loop under autocast.

After each one, other calls must give exactly what they gave at the start, and no slot, thread or lock may be
left held. The tests run a short form. The models are small and have random weights.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import io
import math
import random
import threading
import time
import types
from collections.abc import Callable, Iterator
from typing import Any

from gpu_dash import TimeLimitExceeded, zerogpu_decorator

from .stress import scratch_manager, wait_until

_LONGEST_LIMIT_S = 0.06


def tiny_model(device: str) -> Any:
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, pad_token_id=0, **sizes))
    model.to(device).eval().generate(prompt(device), max_new_tokens=2)  # It imports much on first use.
    return model


def prompt(device: str) -> Any:
    import torch

    return torch.arange(3, 11, device=device)[None]


def streamer() -> Any:
    """transformers' own streamer, with a word for each token."""
    import transformers

    tokenizer = types.SimpleNamespace(decode=lambda tokens, **_: "".join(f"{token} " for token in tokens))
    return transformers.TextIteratorStreamer(tokenizer, skip_prompt=True)


def run(limits: int, seed: int = 0, device: str = "cpu") -> dict[str, object]:
    import torch
    from tqdm import tqdm

    model, inputs, chance = tiny_model(device), prompt(device), random.Random(seed)
    layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4))).to(device)
    batch = torch.randn(16, 64, device=device)

    def generate(tokens: int, **options: object) -> Any:
        with torch.autocast(device, dtype=torch.bfloat16):
            return model.generate(inputs, max_new_tokens=tokens, min_new_tokens=tokens, **options).tolist()

    def stream(tokens: int) -> Iterator[str]:
        pieces = streamer()
        options = {"streamer": pieces, "max_new_tokens": tokens, "min_new_tokens": tokens}
        threading.Thread(target=model.generate, args=(inputs,), kwargs=options).start()
        yield from pieces

    def denoise(steps: int) -> float:
        bar = tqdm(range(steps), file=io.StringIO())
        for _ in bar:
            with torch.no_grad(), torch.autocast(device, dtype=torch.bfloat16):
                loss = float(layers(batch).mean())
            bar.set_postfix(loss=loss)
        return loss

    def bystander() -> object:
        result = layers(batch)
        return result.dtype, result.requires_grad, result.tolist()

    def is_free(lock: Any) -> bool:
        return lock.acquire(timeout=5) and not lock.release()

    workloads: list[Callable[[int], Any]] = [generate, denoise, stream, denoise]
    landed: collections.Counter[str] = collections.Counter()
    with scratch_manager(enable_gpu=device != "cpu", max_concurrent=1) as manager:

        def call(function: Callable[..., Any], *args: int, limit_s: float = math.inf) -> object:
            result = zerogpu_decorator(function, time_limit=limit_s, manager=manager)(*args)
            return list(result) if function is stream else result

        def later_results() -> list[object]:
            return [call(bystander), call(generate, 3), call(stream, 3), call(denoise, 2)]

        expected, threads, slowest_s = later_results(), set(threading.enumerate()), 0.0
        for number in range(limits):
            workload = workloads[number % len(workloads)]
            with contextlib.suppress(TimeLimitExceeded):
                call(workload, 10**6, limit_s=chance.uniform(0.001, _LONGEST_LIMIT_S))
            stopped_at, record = time.monotonic(), manager.recent_calls(1)[0]
            assert record.outcome == "time_limit", record
            landed[workload.__name__] += 1
            wait_until(lambda: not manager.get_statistics()["calls"], f"limit {number} holds its slot")
            slowest_s = max(slowest_s, time.monotonic() - stopped_at)
            assert all(map(is_free, tqdm.get_lock().locks)), f"limit {number} left tqdm's lock held"
            assert later_results() == expected, f"limit {number} changed a later result"

        def left_over() -> list[str]:
            return [
                t.name for t in set(threading.enumerate()) - threads if not t.name.startswith("gpu-dash-")
            ]

        wait_until(lambda: not left_over(), lambda: f"threads run on: {left_over()}")
    return {"time limits": dict(landed), "slowest slot back, in ms": round(1000 * slowest_s)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limits", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    print(run(**vars(parser.parse_args())))


if __name__ == "__main__":
    main()
