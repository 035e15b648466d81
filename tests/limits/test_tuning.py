"""The settings that act on torch. tests/gpu has them on a real card."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest
from support.machine import SMALL
from support.processes import python

from gpu_dash import GPUResourceManager, Settings, zerogpu_decorator


def tuned(**settings):
    return zerogpu_decorator(manager=GPUResourceManager(False, settings=Settings(**settings)))


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize(
    ("factor", "sizes"), [(None, [1, 5, 8]), (0.5, [1, 3, 4]), (0.01, [1, 1, 1]), (2, [2, 10, 16])]
)
def test_a_batch_size_is_scaled_rounded_and_at_least_one(factor, sizes):
    assert (
        tuned(batch_size_factor=factor)(lambda gpu_context: [*map(gpu_context.batch_size, (1, 5, 8))])()
        == sizes
    )


@pytest.mark.torch
@pytest.mark.everywhere
@pytest.mark.fake_gpu
def test_mixed_precision_wraps_every_shape_of_call_and_nothing_else(decorate, manager, torch):
    def kind():
        return str((torch.ones(2, 2) @ torch.ones(2, 2)).dtype)

    def stream():
        yield kind()

    async def awaited():
        await asyncio.sleep(0.01)
        return kind()

    async def beside(call):
        task = asyncio.create_task(call())
        await asyncio.sleep(0.005)
        return kind(), await task

    plain = decorate(kind)
    assert plain() == "torch.float32"
    manager.update_settings(mixed_precision=True)
    assert [plain(), *decorate(stream)()] == ["torch.bfloat16"] * 2
    assert asyncio.run(beside(decorate(awaited))) == ("torch.float32", "torch.bfloat16")
    manager.update_settings(mixed_precision=None)
    assert plain() == "torch.float32"


@pytest.mark.torch
def test_tensor_cores_are_set_either_way_and_unset_gives_the_app_its_own_back(torch):
    def flags():
        return torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32

    torch.set_float32_matmul_precision("medium")
    try:
        seen = [tuned(tensor_cores=wanted)(flags)() for wanted in (None, True, False, None)]
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == [("medium", True), ("high", True), ("highest", False), ("medium", True)]


def test_graphed_gives_the_function_back_when_off_or_with_no_gpu(machine):
    def graphed(gpu_context):
        return gpu_context.graphed(len)

    assert tuned(cuda_graphs=True)(graphed)() is len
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

    return lambda function: cuda_graphs.replaying(function, "cpu")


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


@pytest.mark.torch
def test_a_weight_that_changes_under_mixed_precision_is_seen_to(torch):
    layer = torch.nn.Linear(1, 1, bias=False)

    @tuned(mixed_precision=True)
    def before_and_after():
        for weight in (2, 3):
            torch.nn.init.constant_(layer.weight, weight)
            yield layer(torch.ones(1, 1)).item()

    assert list(before_and_after()) == [2, 3]


@pytest.mark.torch
def test_tensor_cores_off_holds_against_torchs_newer_flags(torch):
    python("""
        import torch
        from gpu_dash import GPUResourceManager, Settings, zerogpu_decorator
        torch.backends.fp32_precision = "tf32"
        zerogpu_decorator(len, manager=GPUResourceManager(False, settings=Settings(tensor_cores=False)))("")
        assert torch.backends.cudnn.conv.fp32_precision == torch.backends.cuda.matmul.fp32_precision == "ieee"
        assert not torch.backends.cudnn.allow_tf32
    """)
