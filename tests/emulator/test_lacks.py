"""What only a real GPU can do is recorded as the emulator's lack, and not as the app's error."""

import ctypes

import gradio as gr
import pytest

from gpu_dash import zerogpu_decorator
from gpu_dash.emulator import lacks


def cuda_only_operator(torch):
    library = torch.library.Library("tests", "FRAGMENT")
    library.define("fused(Tensor x) -> Tensor")
    library.impl("fused", torch.neg, "CUDA")
    torch.ops.tests.fused(torch.ones(2).cuda())


def caught_by_the_app(torch):
    try:
        ctypes.CDLL("libcudart.so.1")
    except OSError as error:
        raise gr.Error("Something went wrong.") from error


@pytest.mark.zerogpu
@pytest.mark.torch
@pytest.mark.fake_gpu
@pytest.mark.parametrize(
    "work",
    [
        lambda torch: torch.cuda.CUDAGraph(),
        lambda torch: torch.cuda.current_blas_handle(),
        lambda torch: torch.set_default_tensor_type(torch.cuda.FloatTensor),
        lambda torch: torch.cuda.get_device_properties(0).L2_cache_size,
        cuda_only_operator,
        caught_by_the_app,
    ],
)
def test_a_lack_is_named_and_starts_no_fallback(manager, torch, warnings_printed, work):
    with pytest.raises(gr.Error):
        zerogpu_decorator(lambda: work(torch), fallback=lambda: None)()

    (call,) = manager.recent_calls()
    assert (call.outcome, call.cause) == ("platform_error", "emulator_limit")
    assert call.error.startswith("The emulator cannot run") and "not compiled" not in call.error
    assert "is the emulator's lack" in warnings_printed()[0]


@pytest.mark.zerogpu
@pytest.mark.torch
def test_the_apps_own_error_stays_its_own(manager, torch, warnings_printed):
    with pytest.raises(gr.Error):
        zerogpu_decorator(lambda: torch.ones(2).cuda() + torch.ones(2))()

    assert (manager.recent_calls()[0].outcome, manager.recent_calls()[0].cause) == ("error", "mixed_devices")
    assert warnings_printed() == []


def test_nothing_is_blamed_on_the_emulator_outside_it():
    assert not lacks.is_emulator_limit(ImportError("libcudart.so.1: cannot open shared object file"))
