"""Choosing a card for `device=` and `acquire_resources`, through the real NVML binding."""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import Context
from threading import Event
from types import SimpleNamespace

import pytest
from support.machine import LARGE, SEALED, SLICE, SMALL, Gpu, torch_that_sees
from support.waiting import eventually, everything_comes_back

from gpu_dash import ResourcesUnavailable, SettingsError, zerogpu_decorator
from gpu_dash.scheduling.claims import Claims


def where(manager, memory_mb=1000, **options):
    def device_of(gpu_context):
        return gpu_context.device

    return zerogpu_decorator(device_of, memory_mb=memory_mb, manager=manager, **{"device": "auto"} | options)


def block(manager, memory_mb, **options):
    with manager.acquire_resources(memory_required=memory_mb, **options) as context:
        return context.device


@contextmanager
def holding(manager, memory_mb):
    """A block that the test's other calls are not nested in."""
    apart, stack = Context(), ExitStack()
    try:
        yield apart.run(stack.enter_context, manager.acquire_resources(memory_required=memory_mb)).device
    finally:
        apart.run(stack.close)


def torch_that_fails_on(*devices):
    def empty(size, device):
        if device in devices:
            raise RuntimeError("CUDA error: all CUDA-capable devices are busy or unavailable")

    cuda = SimpleNamespace(is_initialized=lambda: False, get_per_process_memory_fraction=lambda index: 1.0)
    cuda.get_device_properties = lambda index: SimpleNamespace(total_memory=2**40)
    cuda.device = nullcontext
    cuda.set_per_process_memory_fraction = lambda fraction, index: None
    seeding = {
        "randint": lambda *_, **__: 0,
        "manual_seed": int,
        "default_generator": SimpleNamespace(manual_seed=int),
    }
    return SimpleNamespace(version=SimpleNamespace(cuda="12.8"), cuda=cuda, empty=empty, **seeding)


@pytest.mark.parametrize("isolate", [False, True])
def test_each_call_gets_the_card_with_most_room_at_that_moment(machine, isolate):
    machine.has(SMALL, LARGE, SEALED)
    manager = machine.manager()
    place = where(manager, isolate=isolate)
    assert place() == "cuda:1"

    machine.has(SMALL, LARGE._replace(used_mb=28_000), SEALED)
    assert place() == "cuda:0"
    assert [record.device for record in manager.recent_calls()] == ["cuda:0", "cuda:1"]
    everything_comes_back(manager)


def test_streams_and_coroutines_are_placed_too(machine):
    machine.has(SMALL, LARGE)
    placed = zerogpu_decorator(device="auto", manager=machine.manager())

    @placed
    def stream(gpu_context):
        yield gpu_context.device

    @placed
    async def awaited(gpu_context):
        return gpu_context.device

    assert [*stream(), asyncio.run(awaited())] == ["cuda:1", "cuda:1"]


def test_reservations_count_before_they_are_allocated_and_a_second_user_leaves_a_margin(machine):
    machine.has(SMALL, LARGE)
    manager = machine.manager()
    assert block(manager, 40_000) == "cuda:1"

    with holding(manager, 25_000) as first:
        assert [first, block(manager, 1000), block(manager, 10_001)] == ["cuda:1", "cuda:0", "cpu"]
        machine.has(SMALL._replace(used_mb=600, pid=1), LARGE)
        assert [block(manager, 9000), block(manager, 9001)] == ["cuda:1", "cpu"]


def test_it_waits_for_room_or_falls_back_as_asked(machine):
    machine.has(SMALL._replace(used_mb=9000))
    manager = machine.manager(max_wait_s=0.05)
    with pytest.raises(ResourcesUnavailable, match="no room"):
        where(manager, 2000)()
    assert where(manager, 2000, fallback=lambda gpu_context: gpu_context.device)() == "cpu"

    with ThreadPoolExecutor(1) as helper:
        waiting = helper.submit(block, manager, 2000, wait=30, cpu_fallback=False)
        eventually(lambda: manager.get_statistics()["waiting"])
        machine.has(SMALL)
        assert waiting.result() == "cuda:0"


@pytest.mark.parametrize("isolate", [False, True])
def test_a_card_that_fails_its_first_allocation_is_passed_over(machine, caplog, isolate):
    machine.has(SMALL, LARGE)
    manager = machine.manager(torch_that_fails_on("cuda:1"))

    assert where(manager, isolate=isolate)() == "cuda:0" == block(manager, 1000)
    assert "cuda:1 is skipped" in caplog.text and "busy or unavailable" in caplog.text
    with pytest.raises(ResourcesUnavailable, match="a first allocation failed on cuda:1, cuda:0"):
        where(machine.manager(torch_that_fails_on("cuda:0", "cuda:1")), isolate=isolate)()
    assert [record.outcome for record in manager.recent_calls()] == ["ok", "ok"]
    everything_comes_back(manager)


def test_a_card_that_cannot_be_read_is_never_picked_but_can_be_named(machine):
    machine.has(SEALED)
    manager = machine.manager()
    with pytest.raises(ResourcesUnavailable, match="no GPU's memory can be read"):
        where(manager)()
    assert [block(manager, 0), where(manager, device=0)(), where(manager, device=None)()] == [
        "cpu",
        "cuda:0",
        "cuda:0",
    ]


def test_a_card_that_vanishes_is_unknown_and_the_others_keep_their_numbers(machine):
    machine.has(LARGE, SMALL)
    manager = machine.manager()
    assert where(manager)() == "cuda:0"

    machine.has(LARGE._replace(lost=1), SMALL)
    assert where(manager)() == "cuda:1"
    assert [(r.name, r.total_mb) for r in manager._engine.readings()[:2]] == [
        ("Large", None),
        ("Small", 10_000),
    ]


@pytest.mark.parametrize(
    ("visible", "device"),
    [("1,0", "cuda:0"), ("GPU-aa,GPU-bb", "cuda:1"), ("MIG-dddd-4444", "cuda:0"), ("", "cpu")],
)
def test_only_visible_cards_are_picked_under_their_visible_numbers(machine, monkeypatch, visible, device):
    machine.has(SMALL, LARGE, SLICE)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert where(machine.manager())() == device


@pytest.mark.parametrize(("order", "device"), [("FASTEST_FIRST", "cuda:0"), ("PCI_BUS_ID", "cuda:1")])
def test_unlike_cards_are_numbered_as_cuda_will_number_them(machine, monkeypatch, order, device):
    whole = "GPU-{0}{0}-{0}-{0}-{0}-{0}{0}{0}".format
    machine.has(Gpu(whole("aaaa"), "Small", 10_000), Gpu(whole("bbbb"), "Large", 40_000))
    monkeypatch.setenv("CUDA_DEVICE_ORDER", order)
    assert where(machine.manager())() == device


def test_an_index_names_a_card_and_means_nothing_where_there_is_none(machine):
    assert [where(machine.manager(device_id=3), device=d)() for d in (1, "auto", None)] == ["cpu"] * 3

    machine.has(SMALL, LARGE)
    manager = machine.manager(device_id=1)
    assert [where(manager, device=d)() for d in (0, None)] == ["cuda:0", "cuda:1"]
    assert manager.get_device_string() == "cuda:1" == where(machine.manager(disable=True))()
    with pytest.raises(SettingsError, match="device is 2, but the visible GPUs are 0 to 1"):
        where(manager, device=2)
    with pytest.raises(SettingsError, match="device_id is 2"):
        where(machine.manager(device_id=2))
    with pytest.raises(SettingsError, match="device must be the index"):
        where(manager, device="cuda:0")


def test_the_app_and_a_command_see_each_others_claims(machine):
    machine.has(SMALL)
    manager, asks = machine.manager(), ["run", "--memory-mb", 6000, "--wait", 0, "--"]

    def claims():
        with (shared := Claims(manager.settings)).locked():
            return shared.read()

    with holding(manager, 6000):
        (claim,) = claims()
        assert (claim.uuid, claim.memory_mb, claim.owner.pid) == (SMALL.uuid, 6000, os.getpid())
    eventually(lambda: not claims())

    command = machine.start(*asks, "sleep", 60)
    eventually(lambda: "Running on" in command.said())
    assert block(manager, 6000) == "cpu"
    command.kill()
    eventually(lambda: block(manager, 6000) == "cuda:0")


def test_claims_that_cannot_be_used_or_that_hang_do_not_fail_a_call(machine, tmp_path, monkeypatch, caplog):
    machine.has(SMALL)
    (tmp_path / "home").mkdir()
    (tmp_path / "home/claims").touch()
    assert where(machine.manager())() == "cuda:0" and "placed without the claims" in caplog.text

    monkeypatch.setattr("gpu_dash.scheduling.placement._DISK_WAIT_S", 0.02)
    monkeypatch.setattr(Claims, "locked", lambda *_: time.sleep(600))
    assert where(machine.manager())() == "cuda:0"


def test_the_apps_own_process_does_not_make_a_card_shared(machine):
    machine.has(SMALL._replace(used_mb=3000, pid=os.getpid(), process_mb=3000))
    assert block(machine.manager(), 7000) == "cuda:0"


def test_a_card_that_hangs_does_not_keep_the_caller(machine, clock):
    machine.has(SMALL)
    torch, asked, answer = torch_that_fails_on(), Event(), Event()
    torch.empty = lambda *_, **__: (asked.set(), answer.wait(30))
    manager = machine.manager(torch)
    with (
        clock.skipping(60, once=asked.is_set),
        pytest.raises(ResourcesUnavailable, match="no answer from cuda:0"),
    ):
        where(manager)()
    answer.set()
    everything_comes_back(manager)


def test_a_mig_slice_is_not_given_the_memory_readings_of_its_card(machine):
    machine.has(LARGE)
    (reading, _) = machine.manager(torch_that_sees("bbbb-2222", 5000))._engine.readings()
    assert (reading.total_mb, reading.free_mb) == (5000, None)
