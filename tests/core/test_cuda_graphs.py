"""`gpu_context.graphed`, against a model of torch's capture. tests/gpu has it on a real card."""

import contextlib
from types import SimpleNamespace

import pytest
from support.machine import SMALL

from gpu_dash import GPUResourceManager, Settings, zerogpu_decorator


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_graphed_gives_the_function_back_when_off_or_with_no_gpu(machine):
    def graphed(gpu_context):
        return gpu_context.graphed(len)

    on_cpu = GPUResourceManager(False, settings=Settings(cuda_graphs=True))
    assert zerogpu_decorator(graphed, manager=on_cpu)() is len
    machine.has(SMALL)
    assert zerogpu_decorator(graphed, manager=machine.manager())() is len


@pytest.fixture
def replaying(torch, monkeypatch):
    """CUDA's capture, on the CPU: it notes the kernels, and a replay runs them on the same memory."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Graph(TorchDispatchMode):
        def __init__(self):
            super().__init__()
            self.kernels = []

        def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
            if not torch.is_tensor(result := kernel(*args, **kwargs or {})):
                raise RuntimeError("operation not permitted when stream is capturing")
            self.kernels.append((kernel, args, kwargs or {}, result))
            return result

        def replay(self):
            for kernel, args, kwargs, result in self.kernels:
                result.copy_(kernel(*args, **kwargs))

    def stream():
        return SimpleNamespace(wait_stream=lambda other: None)

    parts = {
        "CUDAGraph": Graph,
        "graph": lambda graph, **_: graph,
        "Stream": stream,
        "current_stream": stream,
    }
    for name, part in (parts | dict.fromkeys(["stream", "device"], contextlib.nullcontext)).items():
        monkeypatch.setattr(torch.cuda, name, part)
    from gpu_dash.core import cuda_graphs

    return lambda function: cuda_graphs.with_graph_replay(function, "cpu")


@pytest.mark.torch
def test_a_graph_is_captured_once_for_each_shape_and_its_results_are_the_callers_own(torch, replaying):
    class Model:
        runs = 0

        def forward(self, values, scale):
            self.runs += 1
            return {"scaled": values * scale}

    model, inputs = Model(), [([1.0], 2), ([3.0], 2), ([3.0], 5), ([1.0, 2.0], 2), ([4.0], 2)]
    with torch.no_grad():
        results = [replaying(model.forward)(torch.tensor(values), scale=scale) for values, scale in inputs]

    assert [result["scaled"].tolist() for result in results] == [[2], [6], [15], [2, 4], [8]]
    assert model.runs == 3 * 4


@pytest.mark.torch
def test_what_a_graph_cannot_follow_runs_as_usual(torch, replaying, caplog):
    def total(values):
        return values.sum().item()

    assert replaying(torch.neg)(torch.ones(1, requires_grad=True)).requires_grad
    with torch.no_grad():
        assert [replaying(total)(torch.ones(2) * n) for n in (1, 2)] == [2, 4]
        assert replaying(lambda values: sum(values))([torch.ones(1)] * 3) == 3
    assert caplog.text.count("cannot be captured") == 1


@pytest.mark.torch
def test_a_module_whose_weights_have_moved_is_captured_again_and_graphs_can_nest(torch, replaying):
    model = torch.nn.Linear(1, 1, bias=False)

    def outer(values):
        return replaying(model)(values) + 1

    with torch.no_grad():
        for weight in (2.0, 3.0):
            model.weight.data = torch.tensor([[weight]])
            assert replaying(model)(torch.ones(1, 1)).item() == weight
        assert replaying(outer)(torch.ones(1, 1)).item() == 4
