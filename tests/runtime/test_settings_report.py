"""The values in force, the places that set them, and the warnings of a lockout."""

import gc
import math
import weakref
from pathlib import Path

import pytest
from support.history import record
from support.machine import SMALL

from gpu_dash import GPUResourceManager, Settings, TimeLimitExceeded, zerogpu_decorator
from gpu_dash.config import per_function
from gpu_dash.config.paste import lines_for
from gpu_dash.core.records import CallDetails
from gpu_dash.runtime.live_settings import apply_edits
from gpu_dash.runtime.lockouts import lockout_warnings
from gpu_dash.runtime.settings_report import function_rows, setting_rows

FILE = Path("gpu_dash.toml")


def declare(manager, **options):
    return zerogpu_decorator(lambda: None, name="f", manager=manager, **options)


def limits_of(manager):
    return {row.name: (row.value, row.source) for row in function_rows(manager._engine)["f"]}


def test_each_setting_has_its_value_in_force_and_its_source_and_no_secret(monkeypatch):
    FILE.write_text("low_time_limit_s = 3\n[[changes]]\nmax_waiting = 2")
    monkeypatch.setenv("GPU_DASH_TOKEN", "sesame")
    manager = GPUResourceManager(False, settings=Settings(batch_size_factor=0.5))
    manager.update_settings(max_wait_s="2m", low_time_limit_s=3)
    rows = setting_rows(manager._engine)

    assert set(rows) >= {
        ("max_concurrent", "3", "default", True),
        ("low_memory_mb", "", "default", True),
        ("low_time_limit_s", "3", "gpu_dash.toml", True),
        ("max_waiting", "2", "[[changes]] in gpu_dash.toml", True),
        ("batch_size_factor", "0.5", "an argument", True),
        ("max_wait_s", "120", "changed while running", True),
        ("token", "set", "GPU_DASH_TOKEN", False),
        ("webhook_url", "", "default", False),
    }
    assert [row.is_live for row in rows] == sorted((row.is_live for row in rows), reverse=True)
    assert "functions" not in [row.name for row in rows]


@pytest.mark.everywhere
def test_every_value_that_is_shown_can_be_typed_back(manager):
    manager.update_settings(high_time_limit_s=math.inf, batch_size_factor=1e-7)
    _function, engine = declare(manager, time_limit=0.25, memory_mb=100), manager._engine

    def shown():
        values = {row.name: row.value for row in setting_rows(engine) if row.is_live}
        return values | {"functions": {"f": {row.name: row.value for row in function_rows(engine)["f"]}}}

    before = shown()
    apply_edits(engine, before)
    assert shown() == before and list(before["functions"]["f"]) == list(per_function.PARSERS)
    assert lines_for(engine.settings) is not None


def test_each_limit_of_a_function_names_the_place_that_set_it():
    FILE.write_text("low_memory_mb = 900\n[functions.F]\npriority = low\nduration = 10")
    manager = GPUResourceManager(False)
    declare(manager, in_verdict=False)
    assert limits_of(manager) == {
        "time_limit": ("60", "low_time_limit_s (default)"),
        "memory_mb": ("900", "low_memory_mb (gpu_dash.toml)"),
        "duration": ("10", "gpu_dash.toml"),
        "priority": ("low", "gpu_dash.toml"),
        "in_verdict": ("false", "the decorator"),
    }

    apply_edits(manager._engine, {"functions": {"f": {"duration": 100}}})
    assert limits_of(manager)["time_limit"] == ("200", "twice duration (changed while running)")
    assert limits_of(manager)["priority"] == ("low", "gpu_dash.toml")


def test_a_callable_duration_has_no_value_and_is_not_kept_alive(manager):
    def duration():
        return 5

    declare(manager, duration=duration)
    reference = weakref.ref(duration)
    del duration
    gc.collect()
    assert limits_of(manager)["duration"] == ("", "a function on the decorator computes it for each call")
    assert reference() is None


@pytest.mark.zerogpu
def test_the_reservation_is_shown_when_no_duration_is_set(manager):
    declare(manager)
    assert limits_of(manager)["duration"] == ("60", "ZeroGPU's default")
    declare(manager, time_limit=20)
    assert limits_of(manager)["duration"] == ("30", "time_limit (the decorator) plus 10 s for a cold start")


@pytest.mark.parametrize(
    ("file", "variables", "options", "live", "advice"),
    [
        ("", {}, {"time_limit": 9}, {}, "Raise it with time_limit=… on the decorator."),
        ("functions.f.time_limit = 9", {}, {"time_limit": 99}, {}, "function's time_limit in gpu_dash.toml."),
        (
            "[[changes]]\nfunctions.f.time_limit = 9",
            {},
            {},
            {},
            "time_limit in [[changes]] in gpu_dash.toml.",
        ),
        ("", {"FUNCTIONS": "{f = {time_limit = 9}}"}, {}, {}, "time_limit in GPU_DASH_FUNCTIONS."),
        ("", {}, {}, {"functions": {"f": {"time_limit": 9}}}, "time_limit, which was changed while the app"),
        ("", {}, {}, {}, "limit of normal priority. Raise it with GPU_DASH_NORMAL_TIME_LIMIT_S."),
        ("low_time_limit_s = 9", {}, {"priority": "low"}, {}, "with low_time_limit_s in gpu_dash.toml."),
        (
            "",
            {},
            {"duration": 100},
            {},
            "twice the duration, as no time_limit is set. Raise it with duration=…",
        ),
        ("", {}, {"duration": lambda: 100}, {}, "twice the duration"),
        ("", {}, {"duration": lambda: 1}, {}, "limit of normal priority"),
        ("functions.f.duration = 100", {}, {}, {}, "this function's duration in gpu_dash.toml."),
    ],
)
def test_a_time_limits_message_names_the_place_that_set_it(
    clock, monkeypatch, file, variables, options, live, advice
):
    FILE.write_text(file)
    for name, value in variables.items():
        monkeypatch.setenv(f"GPU_DASH_{name}", value)
    manager = GPUResourceManager(False)
    work = zerogpu_decorator(lambda: clock.advance(1000), name="f", manager=manager, **options)
    manager.update_settings(**live)
    with pytest.raises(TimeLimitExceeded) as caught:
        work()
    assert advice in str(caught.value)


@pytest.mark.parametrize(
    ("memory_mb", "advice"),
    [
        (50, "Raise it with memory_mb=… on the decorator."),
        (None, "That is the ceiling of normal priority. Raise it with normal_memory_mb in gpu_dash.toml."),
        (64, "on the decorator. It is also the ceiling of normal priority. Raise it with normal_memory_mb"),
    ],
)
def test_a_memory_limits_message_names_the_place_that_set_it(memory_mb, advice):
    FILE.write_text("normal_memory_mb = 64")
    manager = GPUResourceManager(False)
    work = zerogpu_decorator(lambda: len(b"x" * 2**29), memory_mb=memory_mb, isolate=True, manager=manager)
    with pytest.raises(Exception, match="memory limit") as caught:
        work()
    assert advice in str(caught.value)


@pytest.mark.zerogpu
@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"duration": 80}, None),
        ({"duration": lambda: 1000}, None),
        (
            {"duration": 81},
            "f reserves 122 s of quota for each call. That is more than the daily quota of anon",
        ),
        ({"time_limit": 300}, "anonymous (120 s) and free (300 s) visitors, so they are always refused"),
        ({"time_limit": 300}, "comes from time_limit (the decorator)"),
        ({"duration": 61, "size": "xlarge"}, "a GPU of size xlarge costs double"),
        ({"duration": "auto", "time_limit": 100}, "until it has learned its run time"),
    ],
)
def test_a_reservation_above_a_daily_quota_is_warned_of(manager, options, said):
    declare(manager, **options)
    assert [said in warning for warning in lockout_warnings(manager._engine)] == ([True] if said else [])
    manager.update_settings(functions={"f": {"duration": 30}})
    assert not lockout_warnings(manager._engine)


def test_limits_that_no_call_could_meet_are_warned_of(manager):
    declare(manager, duration=1000)
    assert not lockout_warnings(manager._engine)
    manager.update_settings(normal_memory_mb=4, functions={"f": {"time_limit": "30ms"}})
    assert lockout_warnings(manager._engine) == [
        "f has a time limit of 0.03 s. It is likely to stop every call.",
        "f has a memory limit of 4 MB. It is likely to stop every call.",
    ]

    manager._engine.history.add(record(1, run_s=12, peak_memory_mb=2), CallDetails())
    manager.update_settings(functions={"f": {"time_limit": 10}})
    (warning,) = lockout_warnings(manager._engine)
    assert "time limit of 10 s, and its fastest recent call took 12 s" in warning


def test_a_reservation_of_more_memory_than_the_gpu_has_is_warned_of(machine):
    machine.has(SMALL)
    manager = machine.manager(normal_memory_mb="64GB")
    declare(manager)
    assert lockout_warnings(manager._engine) == [
        "f reserves 65,536 MB, but Small has 10,000 MB, so every call is refused."
    ]
