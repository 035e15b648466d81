"""What ZeroGPU's workers do with real kernels. These run only on a card, under `emulate --device cuda`."""

import pytest
from support.processes import EMULATE, python

pytestmark = [pytest.mark.gpu, pytest.mark.kernels]

ON_CUDA = [*EMULATE, "--device=cuda", "--quota=10000"]


@pytest.fixture(autouse=True)
def needs_the_client():
    pytest.importorskip("gradio")


@pytest.mark.timeout(600)
def test_a_model_that_is_compiled_at_import_gives_what_it_gave_before():
    python(
        """
        from gpu_dash import zerogpu_decorator
        from concurrent.futures import ThreadPoolExecutor
        import spaces, torch
        from torch import nn

        model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 8)).eval().to("cuda")
        batch = torch.randn(4, 64)

        @zerogpu_decorator(duration=500)
        @torch.no_grad()
        def compile_model():
            return spaces.aoti_compile(torch.export.export(model, (batch.cuda(),)))

        @torch.no_grad()
        def infer():
            return model(batch.cuda()).cpu()

        expected = zerogpu_decorator(infer, name="eager")()
        spaces.aoti_apply(compile_model(), model)
        spaces.zero.startup()  # As `launch` does.
        compiled = zerogpu_decorator(infer, name="compiled", memory_mb=100)
        with ThreadPoolExecutor(1) as visitor:
            for _ in range(2):
                torch.testing.assert_close(visitor.submit(compiled).result(), expected, atol=1e-3, rtol=1e-3)
        """,
        ON_CUDA,
        timeout=580,
    )


def test_a_caught_kernel_assertion_retires_its_worker_and_the_next_draws_other_numbers():
    python(
        """
        from gpu_dash import zerogpu_decorator
        import os, torch

        @zerogpu_decorator
        def look_up(index):
            noise = torch.randn(2, device="cuda").tolist()
            try:
                value = torch.arange(3, device="cuda")[torch.tensor([index], device="cuda")].item()
            except RuntimeError:
                value = "sorry"
            return os.getpid(), value, noise

        pids, values, noise = zip(*map(look_up, (1, 99, 1)))
        assert values == (1, "sorry", 1) and pids[0] == pids[1] != pids[2] and noise[0] != noise[2]
        """,
        ON_CUDA,
    )
