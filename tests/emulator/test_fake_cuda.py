"""`cuda` on CPU torch, under the emulator."""

import copy
import os
import threading

import gradio as gr
import pytest

from gpu_dash import zerogpu_decorator

pytestmark = [pytest.mark.zerogpu, pytest.mark.torch]


@pytest.fixture
def torch():
    import torch

    return torch


@pytest.mark.parametrize("ours", [True, False])
@pytest.mark.fake_gpu
def test_a_model_on_cuda_computes_what_it_does_on_the_cpu(manager, torch, ours):
    import spaces

    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.Linear(8, 2))
    inputs = torch.rand(3, 8)
    expected = model(inputs).tolist()
    model.to("cuda")

    @(zerogpu_decorator if ours else spaces.GPU)
    def predict():
        results = []
        helper = threading.Thread(target=lambda: results.append(model(inputs.cuda())))
        helper.start()
        helper.join()
        return str(results[0].device), results[0].detach().cpu().tolist(), os.getpid()

    device, result, pid = predict()
    assert (device, result) == ("cuda:0", expected) and pid != os.getpid()


@pytest.mark.kernels
def test_the_common_ways_of_reaching_the_gpu_work(manager, torch):
    @zerogpu_decorator
    def devices():
        noise = torch.randn(2, generator=torch.Generator("cuda").manual_seed(1), device="cuda")
        made = [
            noise,
            torch.ones(2).to(0),
            torch.ones(2).to("cuda", torch.float16),
            torch.ones(2).to(device=noise.device),
            torch.ones(2).type_as(noise),
            torch.as_tensor([1.0], device="cuda:0"),
            torch.zeros_like(noise) + torch.tensor(1.0),
            noise[torch.tensor([0])],
            noise.chunk(2)[1],
            copy.deepcopy(noise),
            torch.nn.Parameter(noise),
            torch.nn.Linear(2, 2).cuda().half().weight,
        ]
        assert repr(noise).startswith("tensor(")
        back = [
            noise.cpu(),
            noise.to("cpu"),
            torch.zeros(2).copy_(noise),
            torch.ones_like(noise, device="cpu"),
        ]
        return {str(t.device) for t in made}, {str(t.device) for t in back}, noise.cpu()

    made, back, tensor = devices()
    assert (made, back, tensor.shape) == ({"cuda:0"}, {"cpu"}, (2,))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda torch: torch.ones(2).cuda() + torch.ones(2), "same device"),
        (lambda torch: torch.ones(2).cuda().numpy(), "Tensor.cpu()"),
    ],
)
def test_mistakes_that_fail_on_a_card_fail_here(manager, torch, mistake, message):
    with pytest.raises(gr.Error):
        zerogpu_decorator(lambda: mistake(torch))()

    assert message in manager.recent_calls()[0].error


def test_a_cuda_tensor_cannot_be_returned_to_the_web_process(manager, torch):
    with pytest.raises(gr.Error, match="result"):
        zerogpu_decorator(lambda: torch.ones(2).cuda())()

    assert "Call .cpu() on it" in manager.recent_calls()[0].error
    assert manager.recent_calls()[0].outcome == "unpicklable"
