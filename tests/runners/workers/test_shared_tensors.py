"""CPU tensors cross to and from a ZeroGPU worker by shared memory, or by copy where that cannot be had."""

import gc
import os
import resource
import time

import psutil
import pytest
from support.waiting import eventually, everything_comes_back

from gpu_dash import zerogpu_decorator
from gpu_dash.runners.workers import file_descriptors, shared_tensors

pytestmark = [pytest.mark.zerogpu, pytest.mark.torch]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def open_tensor_files():
    gc.collect()
    with os.scandir("/proc/self/fd") as entries:
        return sum("gpu-dash-tensor" in os.path.realpath(entry.path) for entry in entries)


def test_a_result_is_shared_and_keeps_its_type_values_and_views(manager, torch):
    def make():
        whole = torch.arange(12, dtype=torch.bfloat16).reshape(3, 4)
        return whole, whole.T[1:], torch.nn.Parameter(torch.ones(2)), torch.empty(0), torch.eye(2).to_sparse()

    results = zerogpu_decorator(make)()

    for got, wanted in zip(results, make(), strict=True):
        assert type(got) is type(wanted)
        torch.testing.assert_close(got, wanted, check_stride=True)
    whole, view, *_ = results
    whole.zero_()
    assert whole.is_shared() and not view.any()


def test_an_argument_is_shared_as_under_spaces_gpu(manager, torch):
    import spaces

    def add_one(tensor):
        tensor += 1

    for function in (spaces.GPU(add_one), zerogpu_decorator(add_one)):
        tensor = torch.zeros(3)
        function(tensor), function(tensor)
        assert tensor.is_shared() and tensor.tolist() == [2, 2, 2]


def test_a_result_can_be_passed_on_to_either_decorator(manager, torch):
    import spaces

    result = zerogpu_decorator(lambda: torch.ones(3))()

    for decorate in (spaces.GPU, zerogpu_decorator):
        assert decorate(lambda tensor: tensor.sum().item())(result) == 3


def test_a_result_outlives_a_worker_that_is_retired(manager, torch):
    @zerogpu_decorator
    def last(gpu_context):
        gpu_context.mark_failed("CUDA error: device-side assert triggered")
        return torch.ones(3), os.getpid()

    tensor, pid = last()

    eventually(lambda: not psutil.pid_exists(pid))
    assert tensor.is_shared() and tensor.tolist() == [1, 1, 1]


def test_each_item_keeps_the_values_that_it_was_yielded_with(manager, torch):
    @zerogpu_decorator
    def steps():
        state = torch.zeros(1)
        for _ in range(400):
            yield state.add_(1)

    assert [item.item() for item in steps()] == list(range(1, 401))


def test_a_stream_that_is_closed_leaves_no_memory_open(manager, torch):
    @zerogpu_decorator
    def endless():
        while True:
            yield torch.ones(3)
            time.sleep(0.001)

    before = open_tensor_files()
    items = endless()
    assert next(items).is_shared()
    items.close()
    everything_comes_back(manager)

    eventually(lambda: open_tensor_files() == before)


def test_more_tensors_than_the_process_may_open_files_cross_both_ways(manager, torch):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    count = psutil.Process().num_fds() * 4 + 1200
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, limits[1]))
    try:
        double = zerogpu_decorator(lambda tensors: [2 * tensor for tensor in tensors])
        fresh = zerogpu_decorator(lambda: [torch.tensor(number) for number in range(count)])
        results = double(fresh())
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    assert [tensor.item() for tensor in results] == list(range(0, 2 * count, 2))


def refuse(*args):
    raise OSError("refused")


@pytest.mark.parametrize(
    ("module", "name", "stand_in"),
    [
        (file_descriptors, "send", refuse),
        (os, "memfd_create", refuse),
        (shared_tensors, "_SHARED_MEMORY", "/proc"),
    ],
    ids=["a full socket", "no memory files", "no room"],
)
def test_a_tensor_that_cannot_be_shared_is_copied(manager, monkeypatch, torch, module, name, stand_in):
    monkeypatch.setattr(module, name, stand_in)
    given = torch.ones(3, dtype=torch.float16)

    result = zerogpu_decorator(lambda tensor: 2 * tensor)(given)

    assert (result.dtype, result.tolist()) == (torch.float16, [2, 2, 2])
    assert (given.is_shared(), result.is_shared()) == (module is not shared_tensors, module is shared_tensors)
