"""Changing settings while the app runs, and limits for single functions."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import pytest
from support.machine import LARGE, SMALL
from support.waiting import eventually

from gpu_dash import GPUResourceManager, Settings, SettingsError, zerogpu_decorator
from gpu_dash.runtime.live_settings import apply_edits


def limits(gpu_context):
    return round(gpu_context.remaining_time), gpu_context.memory_allocated, gpu_context.priority


@pytest.mark.everywhere
def test_a_functions_limits_change_without_its_code_and_in_a_warm_worker(decorate, manager):
    work = decorate(limits, time_limit=30, memory_mb=100, name="Model.run")
    assert work() == (30, 100, "normal")

    manager.update_settings(functions={"model.run": {"time_limit": "1m", "priority": "high", "duration": 80}})
    assert work() == (60, 100, "high") and manager.recent_calls()[0].requested_s in (None, 120)
    manager.update_settings(functions=None)
    assert work() == (30, 100, "normal")


def test_the_file_overrides_a_function_and_a_name_that_fits_none_is_warned_of(caplog):
    Path("gpu_dash.toml").write_text("[functions.limits]\nmemory_mb = 1GB\n[functions.limts]\nmemory_mb = 1")
    manager = GPUResourceManager(False)
    assert zerogpu_decorator(limits, memory_mb=5, manager=manager)() == (120, 1024, "normal")
    manager._engine.on_serving(None)
    assert "'limts', but no decorated function has that name. Did you mean limits?" in caplog.text


def test_more_slots_let_a_waiting_call_in(manager):
    manager.update_settings(max_concurrent=1)
    go = Event()
    with ThreadPoolExecutor(2) as callers:
        for _ in range(2):
            callers.submit(zerogpu_decorator(go.wait), 30)
        eventually(lambda: manager.get_statistics()["waiting"] == 1)
        assert manager.update_settings(max_concurrent=2) is manager.settings
        assert manager.get_statistics()["active_contexts"] == 2
        go.set()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"device_id": 2}, "device_id is 2, but the visible GPUs are 0 to 1"),
        ({"max_memory_gb": 12}, "max_memory_gb is 12, but Small has 9.8 GB"),
        ({"tensor_cores": True}, "needs compute capability 8.0, and Small has 7.5"),
        ({"mixed_precision": "bf16"}, "Set it to float16"),
        ({"high_memory_mb": "64GB"}, "high_memory_mb is 65,536 MB, but Large has 40,000"),
        ({"max_memory_gb": 1, "low_memory_mb": 2000}, "but max_memory_gb has 1,024"),
        ({"max_memory_gb": "64MB"}, "limits reserves 100 MB, which is more than max_memory_gb"),
        ({"normal_memory_mb": 50}, "limits: memory_mb=100 is above the 50 MB ceiling"),
        ({"functions": {"limits": {"memory_mb": "1000GB"}}}, "memory_mb of limits"),
        ({"batch_size_factor": 0}, "batch_size_factor must be a number above 0"),
        ({"max_concurent": 2}, "Did you mean max_concurrent?"),
        ({"home": "/elsewhere"}, "home is read only at the start"),
    ],
)
def test_a_change_that_cannot_work_is_refused_whole(machine, change, message):
    machine.has(SMALL._replace(major=7), LARGE)
    manager = machine.manager()
    work, before = zerogpu_decorator(limits, memory_mb=100, manager=manager), manager.settings
    namesake = zerogpu_decorator(limits, manager=manager)
    with pytest.raises(SettingsError, match=message):
        manager.update_settings(normal_time_limit_s=5, **change)
    assert manager.settings is before and work() == (120, 100, "normal") and namesake()[0] == 120


def test_a_change_is_checked_against_the_card_that_it_chooses(machine):
    machine.has(SMALL._replace(major=7), LARGE)
    manager = machine.manager()
    device = zerogpu_decorator(lambda gpu_context: gpu_context.device, manager=manager)
    assert device() == "cuda:0"
    manager.update_settings(device_id=1, max_memory_gb=12, tensor_cores=True)
    assert device() == "cuda:1"
    with pytest.raises(SettingsError, match="tensor_cores"):
        manager.update_settings(device_id=0, max_memory_gb=None)


def test_a_setting_that_was_already_unusable_does_not_block_another_change():
    manager = GPUResourceManager(False, settings=Settings(cuda_graphs=True))
    assert manager.update_settings(max_wait_s=1).cuda_graphs


def test_edits_are_merged_into_the_limits_in_force(manager):
    manager.update_settings(max_waiting=1, functions={"A.b": {"duration": "auto", "time_limit": 3}})
    edits = {"a.b": {"priority": "low", "time_limit": ""}, "c": {"memory_mb": "1GB"}}
    apply_edits(manager._engine, {"max_wait_s": "2m", "max_waiting": "", "functions": edits})

    assert (manager.settings.max_wait_s, manager.settings.max_waiting) == (120, 24)
    assert manager.settings.functions == {
        "A.b": {"duration": "auto", "priority": "low"},
        "c": {"memory_mb": 1024},
    }


def test_an_edit_leaves_alone_a_function_whose_name_differs_only_in_case(manager):
    upper, lower = (zerogpu_decorator(limits, name=name) for name in ("Run", "run"))
    apply_edits(manager._engine, {"functions": {"Run": {"time_limit": 7}}})
    apply_edits(manager._engine, {"functions": {"run": {"time_limit": 9}}})
    assert (upper()[0], lower()[0]) == (7, 9)


@pytest.mark.parametrize(
    "edits",
    [
        {"functions": 3},
        {"functions": ""},
        {"functions": {"f": 3}},
        {"functions": {"f": {"g": {"time_limit": 3}}}},
        {"functions": {"f": {"\ud800": 3}}},
        {"functions": {"f": {"time_limit": "\ud800"}}},
        {"functions": {"": {"time_limit": 3}}},
        {"token": "mine"},
        {"home": "~\ud800"},
        {"max_wait_s": 10**400},
        {"max_wait_s": float("nan")},
        {"max_wait_s": [1]},
        {"\ud800": 1},
        {"x" * 100_000: 1},
    ],
    ids=lambda edits: ascii(edits)[:50],
)
def test_bad_edits_are_refused_whole_with_a_message_that_can_be_sent(manager, edits):
    before = manager.settings
    for asked in ({"max_waiting": 1} | edits, [edits]):
        with pytest.raises(SettingsError) as caught:
            apply_edits(manager._engine, asked)
        assert len(str(caught.value).encode()) < 3000 and manager.settings is before


@pytest.mark.parametrize("name", ["\ud800", "a\nb", "a\x1b[2J", "a\u2028b", "a\u202eb", "x" * 201], ids=ascii)
def test_a_name_that_cannot_be_shown_is_refused_on_every_path(manager, name):
    table = {name: {"time_limit": 5}}
    for change in (
        lambda: apply_edits(manager._engine, {"functions": table}),
        lambda: manager.update_settings(functions=table),
        lambda: Settings(functions=table),
    ):
        with pytest.raises(SettingsError, match=r"cannot be shown|longer than 200") as caught:
            change()
        assert str(caught.value).isprintable()
    Path("gpu_dash.toml").write_text(f"[functions.{json.dumps(name)}]\ntime_limit = 5")
    with pytest.raises(SettingsError):
        Settings()
