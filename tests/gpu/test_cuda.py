"""The VRAM cap, the peak and the interrupt on a real card. These need torch and pytest, but no Gradio."""

import pytest
from support.processes import python
from support.waiting import everything_comes_back, outcomes

from gpu_dash import MemoryLimitExceeded, TimeLimitExceeded, get_gpu_manager, zerogpu_decorator

pytestmark = pytest.mark.gpu

MB = 2**20


@pytest.fixture(autouse=True)
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    torch.zeros(1, device="cuda")
    torch.cuda.empty_cache()
    return torch


def vram(torch, megabytes):
    return torch.empty(megabytes * MB, dtype=torch.uint8, device="cuda")


def test_the_peak_is_exact_and_leaves_out_the_weights(torch):
    weights = vram(torch, 512)
    spike = zerogpu_decorator(
        lambda megabytes: vram(torch, megabytes).device == weights.device, memory_mb=256
    )

    assert spike(200) and spike(50)
    peaks = [record.peak_memory_mb for record in get_gpu_manager().recent_calls()]
    assert peaks == [pytest.approx(50, abs=2), pytest.approx(200, abs=2)]


def test_one_allocation_over_the_cap_is_refused_and_the_cap_is_lifted(torch):
    with pytest.raises(MemoryLimitExceeded):
        zerogpu_decorator(vram, memory_mb=256)(torch, 1024)

    assert get_gpu_manager().recent_calls()[0].peak_memory_mb < 256
    assert vram(torch, 1024).is_cuda


def test_a_growing_allocation_is_stopped_and_its_memory_comes_back(torch):
    before = torch.cuda.memory_allocated()
    with pytest.raises(MemoryLimitExceeded):
        zerogpu_decorator(lambda: [vram(torch, 16) for _ in range(200)], memory_mb=256)()

    everything_comes_back(get_gpu_manager())
    assert torch.cuda.memory_allocated() == before


def test_cached_blocks_are_no_way_round_the_cap(torch):
    vram(torch, 1024)
    with pytest.raises(MemoryLimitExceeded):
        zerogpu_decorator(lambda: len(vram(torch, 512)), memory_mb=128)()


def test_running_out_with_no_cap_is_the_devices_own_error(torch):
    with pytest.raises(torch.cuda.OutOfMemoryError):
        zerogpu_decorator(vram)(torch, 10**7)

    assert outcomes(get_gpu_manager()) == ["out_of_memory"]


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
