"""The settings that act on torch. tests/gpu has them on a real card."""

import asyncio

import pytest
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


@pytest.mark.torch
def test_a_weight_that_changes_under_mixed_precision_is_used_at_its_new_value(torch):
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
