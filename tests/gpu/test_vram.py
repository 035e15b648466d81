"""The VRAM limit of a call that runs alone, on torch's real allocator."""

import contextlib
import time
from contextvars import Context

import pytest
from support.cuda import stand_in
from support.processes import python
from support.waiting import eventually, everything_comes_back, outcomes
from support.work import MB, vram

from gpu_dash import MemoryLimitExceeded, SettingsError, get_gpu_manager, zerogpu_decorator

pytestmark = pytest.mark.gpu

capped = pytest.mark.skipif(stand_in.is_mig(), reason="on this MIG slice the allocator has no cap for a call")


def hold(torch, megabytes, seconds=0.3):
    """Keep a tensor for a while, as a model does its activations."""
    tensor, until = vram(torch, megabytes), time.monotonic() + seconds
    while time.monotonic() < until:
        time.sleep(0.002)
    return len(tensor) // MB


@pytest.fixture(params=["cold", "cached", "fragmented"])
def worker(request, torch):
    """Leave the allocator as earlier calls might have."""
    kept = []
    if request.param != "cold":
        vram(torch, 4000)
    if request.param == "fragmented":
        kept.append(vram(torch, 30))  # It pins the cached segment, whose rest is now a gap.
        assert torch.cuda.memory_stats()["inactive_split_bytes.all.current"] > 3900 * MB
    yield
    kept.clear()


def test_a_call_within_its_limit_passes(torch, worker):
    @zerogpu_decorator(memory_mb=1000)
    def work():
        small = vram(torch, 40)
        return hold(torch, 950, 0.1) + len(small) // MB

    assert work() == 990
    record = get_gpu_manager().recent_calls()[0]
    assert (record.peak_memory_mb, record.memory_shared) == (pytest.approx(990, abs=2), False)


def test_a_call_over_its_limit_fails_and_its_memory_comes_back(torch, worker):
    before = torch.cuda.memory_allocated()
    with pytest.raises(MemoryLimitExceeded, match="its 1000 MB memory limit"):
        zerogpu_decorator(hold, memory_mb=1000)(torch, 1200, 30)

    everything_comes_back(get_gpu_manager())
    assert torch.cuda.memory_allocated() == before
    assert torch.cuda.get_per_process_memory_fraction() == 1


@capped
def test_a_short_spike_over_the_limit_is_refused(torch, worker):
    with pytest.raises(MemoryLimitExceeded):
        zerogpu_decorator(lambda: len(vram(torch, 1200)), memory_mb=1000)()

    assert get_gpu_manager().recent_calls()[0].peak_memory_mb == 0
    assert vram(torch, 1200).is_cuda


def test_a_result_over_the_limit_is_not_returned(torch, worker):
    with pytest.raises(MemoryLimitExceeded):
        zerogpu_decorator(vram, memory_mb=256)(torch, 1024)

    taken_mb = 1024 if stand_in.is_mig() else 0  # Where there is a cap, it refuses the allocation itself.
    assert get_gpu_manager().recent_calls()[0].peak_memory_mb == taken_mb
    assert vram(torch, 1024).is_cuda


@pytest.mark.skipif(not stand_in.is_mig(), reason="the cap refuses a spike")
def test_on_mig_a_short_spike_passes_as_a_workspace_must_and_shows_in_the_peak(torch, worker):
    assert zerogpu_decorator(lambda: len(vram(torch, 1200)), memory_mb=1000)() == 1200 * MB
    assert get_gpu_manager().recent_calls()[0].peak_memory_mb == 1200


def test_a_function_that_tries_again_with_less_succeeds(torch, worker):
    @zerogpu_decorator(memory_mb=1000)
    def shrink():
        for megabytes in (3000, 1500, 750):
            with contextlib.suppress(torch.OutOfMemoryError):
                return hold(torch, megabytes, 30 if megabytes > 1000 else 0.2)

    assert shrink() == 750
    assert outcomes(get_gpu_manager()) == ["ok"]


def test_a_workspace_that_a_library_can_do_without_fails_no_call(torch, worker):
    @zerogpu_decorator(memory_mb=500)
    def convolve():
        with contextlib.suppress(torch.OutOfMemoryError):  # As cuDNN, which catches nothing else.
            vram(torch, 3000)
        return hold(torch, 400, 0.1)

    assert convolve() == 400


def test_an_error_that_hides_the_refusal_is_a_memory_limit(torch, worker):
    @zerogpu_decorator(memory_mb=500)
    def compiled():
        with contextlib.suppress(torch.OutOfMemoryError):
            return hold(torch, 2000, 30)
        raise RuntimeError("run_func_(...) API call failed")

    with pytest.raises(MemoryLimitExceeded, match=r"500 MB .* RuntimeError: run_func_"):
        compiled()
    with pytest.raises(ZeroDivisionError):
        zerogpu_decorator(lambda: 1 / 0, memory_mb=500)()
    assert outcomes(get_gpu_manager()) == ["memory_limit", "error"]


def test_the_apps_own_word_on_a_refusal_reaches_the_visitor(torch):
    gr = pytest.importorskip("gradio")

    @zerogpu_decorator(memory_mb=500)
    def polite(raises, gpu_context):
        with contextlib.suppress(torch.OutOfMemoryError):
            return hold(torch, 2000, 30)
        if raises:
            raise gr.Error("Try a smaller image.")
        gpu_context.mark_failed("too large")
        return "Sorry."

    with pytest.raises(gr.Error, match="Try a smaller image"):
        polite(True)
    assert polite(False) == "Sorry."
    assert outcomes(get_gpu_manager()) == ["memory_limit", "memory_limit"]


def test_gaps_that_a_call_has_left_between_its_tensors_are_not_its_memory(torch):
    @zerogpu_decorator(memory_mb=1000)
    def fragment():
        vram(torch, 900)
        small = vram(torch, 30)
        time.sleep(0.3)
        return hold(torch, 900, 0.1) + len(small) // MB

    assert fragment() == 930


def test_a_call_may_use_the_gaps_when_the_card_has_no_other_room(torch):
    free_mb = torch.cuda.mem_get_info()[0] // MB
    vram(torch, free_mb - 500)
    pin = vram(torch, 30)

    assert zerogpu_decorator(hold, memory_mb=2000)(torch, 1900, 0) == 1900
    del pin


@pytest.mark.parametrize("memory_mb", [None, 8000])
def test_a_card_that_runs_out_below_the_limit_is_not_our_limit(torch, memory_mb):
    weights = vram(torch, torch.cuda.mem_get_info()[0] // MB - 1000)
    with pytest.raises(RuntimeError) as caught:
        zerogpu_decorator(vram, memory_mb=memory_mb)(torch, 4000)

    del weights
    assert not isinstance(caught.value, MemoryLimitExceeded)
    assert outcomes(get_gpu_manager()) == ["out_of_memory"]


def test_the_apps_own_cap_is_put_back(torch):
    torch.cuda.set_per_process_memory_fraction(0.9)
    try:
        zerogpu_decorator(hold, memory_mb=500)(torch, 100, 0)
        assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(0.9)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_with_profile_off_a_call_that_runs_alone_has_no_stack_recorded_or_snapshot_taken(torch, monkeypatch):
    get_gpu_manager().update_settings(profile=False)
    monkeypatch.delattr(torch.cuda, "memory_snapshot")

    @zerogpu_decorator(memory_mb=500)
    def alone():
        return hold(torch, 100, 0.1), torch._C._cuda_isHistoryEnabled()

    assert alone() == (100, False)
    assert get_gpu_manager().recent_calls()[0].peak_memory_mb == 100


def test_a_meter_that_breaks_does_not_fail_the_call(torch, monkeypatch, caplog):
    get_gpu_manager().get_device_string()
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "reset_peak_memory_stats", lambda index: 1 / 0)
        assert zerogpu_decorator(lambda: "fine", memory_mb=10)() == "fine"

    assert get_gpu_manager().recent_calls()[0].peak_memory_mb is None
    assert "without a memory limit" in caplog.text


@capped
@pytest.mark.parametrize("isolate", [False, True])
def test_the_call_that_starts_cuda_is_capped_like_any_other(isolate):
    python(f"""
        import torch
        from support.work import vram
        from gpu_dash import zerogpu_decorator

        @zerogpu_decorator(memory_mb=500, isolate={isolate})
        def shrink():
            try:
                return len(vram(torch, 2000))
            except torch.OutOfMemoryError:
                return "refused"

        assert zerogpu_decorator(torch.cuda.is_initialized, memory_mb=500)() is False
        assert shrink() == shrink() == "refused"
    """)


def test_the_budget_covers_weights_and_calls_and_is_named_when_it_stops_one(torch):
    manager, weights = get_gpu_manager(), vram(torch, 1500)
    manager.update_settings(max_memory_gb=(torch.cuda.memory_reserved() / MB + 548) / 1024)
    try:
        assert zerogpu_decorator(hold)(torch, 500, 0) == 500
        for memory_mb, named in [(None, "max_memory_gb"), (1000, "max_memory_gb"), (9, "its 9 MB")]:
            with pytest.raises(MemoryLimitExceeded, match=named):
                zerogpu_decorator(hold, memory_mb=memory_mb)(torch, 400 if memory_mb == 9 else 600, 30)
        with pytest.raises(RuntimeError):
            vram(torch, 600)
        with pytest.raises(SettingsError, match="weights alone"):
            manager.update_settings(max_memory_gb=1)
    finally:
        manager.update_settings(max_memory_gb=None)
    assert vram(torch, 5000).device == weights.device


def test_cached_memory_is_kept_when_idle_unless_asked(torch):
    zerogpu_decorator(hold)(torch, 500, 0)
    for _ in range(2):
        get_gpu_manager()._engine.samples()

    assert torch.cuda.memory_reserved() >= 500 * MB


@pytest.mark.parametrize(("other_mb", "counted_twice_mb"), [(None, 0), (0, 4000)])
def test_placing_counts_a_calls_tensors_once_unless_they_may_be_anothers(torch, other_mb, counted_twice_mb):
    """NVML's reading includes the tensors, and so does the reservation."""
    manager = get_gpu_manager()

    def enter(stack, megabytes):
        context = Context()
        block = manager.acquire_resources(memory_required=megabytes)
        stack.callback(context.run, block.__exit__, None, None, None)
        return context.run(block.__enter__).device

    def room_mb(device):
        manager._engine.readings()
        return manager._engine.dispatcher._admission.pools[device].placement_room_mb

    if other_mb is not None and torch.cuda.device_count() > 1:
        pytest.skip("the second block would go to another card")
    with contextlib.ExitStack() as stack:
        device = enter(stack, 4000)
        if other_mb is not None:
            enter(stack, other_mb)
        torch.empty(1, device=device)
        before_mb = room_mb(device)
        tensor = vram(torch, 4000, device)
        eventually(lambda: room_mb(device) == pytest.approx(before_mb - counted_twice_mb, abs=100), timeout=5)
        del tensor


@pytest.mark.kernels
@pytest.mark.parametrize("benchmark", [False, True])
def test_a_convolution_whose_tensors_fit_passes_whatever_workspace_cudnn_would_like(torch, benchmark):
    layer, images = torch.nn.Conv2d(256, 256, 5).cuda(), torch.randn(16, 256, 128, 128, device="cuda")

    @zerogpu_decorator(memory_mb=300)  # The output takes 240 MB.
    def convolve():
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, benchmark=benchmark):
            return layer(images).shape

    assert convolve() == convolve() == (16, 256, 124, 124)


@pytest.mark.kernels
def test_cublas_workspace_does_not_fail_a_first_call_that_is_close_to_its_limit():
    python("""
        import torch
        from support.work import vram
        from gpu_dash import zerogpu_decorator

        layer = torch.nn.Linear(512, 512).cuda()

        @zerogpu_decorator(memory_mb=100)
        def infer():
            held = vram(torch, 96)
            return layer(torch.ones(8, 512, device="cuda") @ layer.weight).sum().item()

        assert infer() == infer()
    """)
