"""These tests use CUDA, on a real card or the stand-in. They need torch and pytest, but no Gradio."""

import sys

import pytest
from support.processes import python
from support.waiting import eventually, everything_comes_back, outcomes
from support.work import MB, vram

from gpu_dash import MemoryLimitExceeded, TimeLimitExceeded, get_gpu_manager, zerogpu_decorator
from gpu_dash.cli.doctor import machine
from gpu_dash.devices import cuda, nvml

pytestmark = pytest.mark.gpu


def test_the_peak_is_exact_and_leaves_out_the_weights(torch):
    weights = vram(torch, 512)
    spike = zerogpu_decorator(
        lambda megabytes: vram(torch, megabytes).device == weights.device, memory_mb=256
    )

    assert spike(200) and spike(50)
    peaks = [record.peak_memory_mb for record in get_gpu_manager().recent_calls()]
    assert peaks == [pytest.approx(50, abs=2), pytest.approx(200, abs=2)]


def test_a_growing_allocation_is_stopped_and_its_memory_comes_back(torch):
    before = torch.cuda.memory_allocated()
    with pytest.raises(MemoryLimitExceeded):
        zerogpu_decorator(lambda: [vram(torch, 16) for _ in range(200)], memory_mb=256)()

    everything_comes_back(get_gpu_manager())
    assert torch.cuda.memory_allocated() == before


def test_running_out_with_no_cap_is_the_devices_own_error(torch):
    with pytest.raises(RuntimeError) as bare:  # On a MIG slice, this is an NVML assertion.
        vram(torch, 10**7)
    with pytest.raises(RuntimeError) as decorated:
        zerogpu_decorator(vram)(torch, 10**7)

    assert decorated.type is bare.type
    assert outcomes(get_gpu_manager()) == ["out_of_memory"]


@pytest.mark.kernels
def test_a_loop_of_kernels_is_interrupted_and_cuda_still_works(torch):
    @zerogpu_decorator(time_limit=2)
    def multiply(forever, gpu_context):
        ones = torch.ones(1024, 1024, device=gpu_context.device)
        while (corner := (ones @ ones)[0, 0].item()) and forever:
            pass
        return corner

    with pytest.raises(TimeLimitExceeded):
        multiply(True)

    everything_comes_back(get_gpu_manager())
    assert multiply(False) == 1024


def test_nvml_reads_the_card_that_torch_uses(torch):
    reading = get_gpu_manager()._engine.readings()[0]

    assert reading.device == "cuda:0" and 0 < reading.used_mb < reading.total_mb
    assert reading.total_mb == pytest.approx(torch.cuda.get_device_properties(0).total_memory / MB, rel=0.1)


def test_finding_the_card_leaves_cuda_usable_in_a_fork():
    python("""
        import os, torch
        from gpu_dash import get_gpu_manager
        assert get_gpu_manager().get_device_string() == "cuda:0"
        if os.fork() == 0:
            os._exit(int(torch.zeros(1, device="cuda").item()))
        assert os.wait()[1] == 0
    """)


@pytest.mark.parametrize("isolate", [False, True])
def test_a_placed_call_computes_on_the_card_that_nvml_named(isolate):
    python(f"""
        import torch
        from gpu_dash import get_gpu_manager, zerogpu_decorator
        uuids = {{reading.device: reading.uuid for reading in get_gpu_manager()._engine.readings()}}
        @zerogpu_decorator(device="auto", memory_mb=64, isolate={isolate})
        def where(gpu_context):
            device = torch.ones(1, device=gpu_context.device).device
            return str(device), str(torch.cuda.get_device_properties(device).uuid)
        device, uuid = where()
        assert uuids[device].endswith(uuid) or uuids[device].startswith("MIG-")
    """)


def test_cudas_driver_gives_the_order_of_the_cards(torch, monkeypatch):
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    uuids = nvml.cuda_device_order()
    assert uuids and all(len(uuid) == 40 for uuid in uuids)


def test_a_first_allocation_fails_on_a_card_that_is_not_there(torch):
    assert cuda.try_allocation("cuda:0") is None
    assert cuda.try_allocation(f"cuda:{torch.cuda.device_count()}")


@pytest.fixture
def tuned():
    """Change settings, and have a last call undo what they did to the process."""
    manager = get_gpu_manager()
    yield manager.update_settings
    manager.update_settings(max_memory_gb=None, tensor_cores=None)
    zerogpu_decorator(len)("")


def test_the_budget_counts_the_weights(torch, tuned):
    weights = vram(torch, 600)
    tuned(max_memory_gb=torch.cuda.memory_reserved() / 2**30 + 0.4)
    assert zerogpu_decorator(vram)(torch, 200).device == weights.device
    with pytest.raises(MemoryLimitExceeded, match="max_memory_gb"):
        zerogpu_decorator(vram)(torch, 600)


@pytest.mark.kernels
def test_precision_settings_change_a_product(torch, tuned):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has no TF32")
    matrix = torch.randn(1024, 1024, device="cuda")
    exact, product = matrix.double() @ matrix.double(), zerogpu_decorator(lambda: matrix @ matrix)
    errors = []
    for tensor_cores in (False, True):
        tuned(tensor_cores=tensor_cores)
        errors.append((product() - exact).abs().mean().item())
    assert errors[1] > 20 * errors[0]
    tuned(mixed_precision=True)
    assert product().dtype == torch.bfloat16


def test_cached_memory_goes_back_when_idle(torch, tuned):
    before = torch.cuda.memory_reserved()
    tuned(memory_optimization=True)
    zerogpu_decorator(lambda: len(vram(torch, 512)))()
    eventually(lambda: torch.cuda.memory_reserved() <= before)


@pytest.mark.kernels
def test_a_graph_is_captured_once_and_gives_what_the_function_would(torch, tuned):
    model, runs = torch.nn.Linear(64, 64).cuda(), []
    model.register_forward_hook(lambda *_: runs.append(1))
    batches = torch.randn(5, 8, 64, device="cuda")
    tuned(cuda_graphs=True)

    @zerogpu_decorator
    @torch.inference_mode()
    def infer(batch, gpu_context):
        return gpu_context.graphed(model)(batch)

    results = [infer(batch) for batch in batches]
    assert len(runs) == 4
    torch.testing.assert_close(torch.stack(results), model(batches).detach(), atol=1e-3, rtol=1e-3)


@pytest.mark.kernels
def test_a_function_that_cannot_be_captured_still_runs():
    python(
        """
        import torch
        from gpu_dash import zerogpu_decorator
        def total(values):
            return values.sum().item()
        @zerogpu_decorator
        @torch.no_grad()
        def run(gpu_context):
            return gpu_context.graphed(total)(torch.ones(3, device="cuda"))
        assert run() == run() == 3 and torch.rand(1, device="cuda").item() < 1
        """,
        GPU_DASH_CUDA_GRAPHS="1",
    )


def test_the_doctor_finds_that_torch_computes_on_every_card():
    seen = machine.ask_torch()
    assert seen["gpus"] == len(nvml.visible_gpus()) and not seen["errors"]


def test_a_command_is_run_on_one_card_that_torch_can_use():
    runner = [
        sys.executable,
        "-m",
        "gpu_dash",
        "run",
        "--memory-mb",
        "64",
        "--wait",
        "0",
        "--",
        sys.executable,
    ]
    source = """
        import torch
        one = torch.tensor(1).cuda().mul_(1)
        assert torch.cuda.device_count() == one.item() == 1
    """
    python(source, runner)


def test_torchs_own_errors_about_devices_have_their_causes(torch):
    on_gpu, on_cpu = torch.empty(1, 2, 2, 2, device="cuda"), torch.empty(1, 2, 2, 2)
    convolution = torch.nn.Conv2d(2, 2, 1, bias=False).cuda()
    mistakes = [
        ("mixed_devices", lambda: on_gpu + on_cpu),
        ("mixed_devices", lambda: convolution(on_cpu)),
        ("mixed_devices", lambda: torch.randn(2, device="cuda", generator=torch.Generator())),
        ("cuda_tensor_to_numpy", on_gpu.numpy),
    ]
    for _, mistake in mistakes:
        with pytest.raises((RuntimeError, TypeError)):
            zerogpu_decorator(mistake)()
    assert [record.cause for record in get_gpu_manager().recent_calls()][::-1] == [
        slug for slug, _ in mistakes
    ]
