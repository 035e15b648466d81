"""The recipe "Retrying smaller" of docs/recipes.md, on torch's real allocator."""

import time

import pytest
from support.cuda import stand_in
from support.processes import EMULATE, python
from support.recipes import run_recipe
from support.waiting import outcomes
from support.work import vram

from gpu_dash import MemoryLimitExceeded, get_gpu_manager

pytestmark = pytest.mark.gpu


def retrying(torch, megabytes_each):
    """Return the recipe's function, for a model that gives each input and the size of its batch."""

    def model(numbers):
        layers = [vram(torch, megabytes_each * len(numbers) // 2) for _ in range(2)]
        until = time.monotonic() + 30
        while stand_in.is_mig() and megabytes_each * len(numbers) > 4096 and time.monotonic() < until:
            time.sleep(0.002)  # MIG has no cap, so the error comes only after two samples.
        return torch.tensor([[number, len(numbers)] for number in numbers]).to(layers[0].device)

    return run_recipe("Retrying smaller", {"import gradio as gr": ""}, model=model).embed


def test_the_batch_is_halved_until_it_fits_and_no_input_is_lost_or_repeated(torch):
    assert retrying(torch, 100)(range(80)) == [[number, 32 if number < 64 else 16] for number in range(80)]
    assert outcomes(get_gpu_manager()) == ["ok"]


def test_one_input_that_does_not_fit_ends_the_call(torch):
    with pytest.raises(MemoryLimitExceeded):
        retrying(torch, 5000)(range(1))

    assert outcomes(get_gpu_manager()) == ["memory_limit"]


def test_on_zerogpu_it_retries_in_one_call_and_keeps_its_worker():
    pytest.importorskip("gradio")
    python(
        """
        from gpu_dash import get_gpu_manager
        from concurrent.futures import ThreadPoolExecutor
        import spaces, torch
        from gpu.test_retrying_recipe import retrying

        embed = retrying(torch, 100)
        spaces.zero.startup()  # As `launch` does.
        with ThreadPoolExecutor(1) as visitor:
            for _ in range(2):
                assert visitor.submit(embed, range(64)).result() == [[number, 32] for number in range(64)]
        calls = [(record.outcome, record.cold) for record in get_gpu_manager().recent_calls()]
        assert calls == [("ok", False), ("ok", True)], calls
        """,
        [*EMULATE, "--device=cuda"],
        timeout=170,
    )
