import dataclasses
import inspect
import math
import pickle
import threading
import time
from datetime import timedelta
from pathlib import Path

import gradio as gr
import pytest
from support.waiting import eventually, everything_comes_back, outcomes, scheduler_state

from gpu_dash import (
    GPUContext,
    GPUDashError,
    SettingsError,
    TimeLimitExceeded,
    current_context,
    zerogpu_decorator,
)
from gpu_dash.core import environment

pytestmark = pytest.mark.everywhere


def add(a: int, b: int = 1) -> int:
    """Add."""
    return a + b


@pytest.mark.parametrize(
    "decorate",
    [
        zerogpu_decorator,
        zerogpu_decorator(),
        zerogpu_decorator(priority="low", duration=timedelta(seconds=5), size="large", enable_queue=True),
        lambda function: zerogpu_decorator(function, time_limit=5),
    ],
)
def test_every_spelling_keeps_the_function_as_it_was(manager, decorate):
    decorated = decorate(add)

    assert (decorated(1), decorated(1, b=5)) == (2, 6)
    assert (decorated.__name__, decorated.__doc__) == ("add", "Add.")
    assert inspect.signature(decorated) == inspect.signature(add)
    assert outcomes(manager) == ["ok", "ok"]


def test_the_record_of_a_call(manager):
    before = time.time()
    zerogpu_decorator(time.sleep, priority="high", name="nap")(0.1)

    (record,) = manager.recent_calls()
    assert (record.function, record.outcome, record.priority, record.source) == (
        "nap",
        "ok",
        "high",
        "python",
    )
    assert record.device == ("cuda:0" if environment.is_emulated() else "cpu")
    assert before <= record.started_at <= time.time()
    assert record.first_output_s >= record.run_s >= 0.1
    assert (record.error_type, record.error, record.traceback) == (None, None, None)
    with pytest.raises(dataclasses.FrozenInstanceError):
        record.outcome = "error"


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("priority", "urgent"),
        ("priority", None),
        ("time_limit", 0),
        ("time_limit", -1),
        ("time_limit", math.nan),
        ("time_limit", True),
        ("memory_mb", "lots"),
        ("memory_mb", math.inf),
        ("duration", math.inf),
        ("duration", [5]),
        ("size", "small"),
        ("name", ""),
        ("manager", "mine"),
    ],
)
def test_a_bad_option_fails_at_decoration_by_name(option, value):
    with pytest.raises(SettingsError, match=f"^{option} must"):
        zerogpu_decorator(**{option: value})


@pytest.mark.parametrize("positional", [30, 0, "xlarge"])
def test_a_positional_option_is_refused(positional):
    with pytest.raises(TypeError, match="duration=…, time_limit=…, memory_mb=…"):
        zerogpu_decorator(positional)


def limits(gpu_context):
    if environment.is_emulated():  # There the reservation may end first.
        return gpu_context._spec.time_limit, gpu_context.memory_allocated
    return round(gpu_context.remaining_time + gpu_context.elapsed_time), gpu_context.memory_allocated


@pytest.mark.parametrize(
    ("options", "seconds"),
    [
        ({"priority": "high"}, 180),
        ({}, 120),
        ({"priority": "low"}, 60),
        ({"duration": 10}, 120),
        ({"duration": 100}, 200),
        ({"duration": lambda: 100}, 200),
        ({"duration": 100, "time_limit": 7}, 7),
    ],
)
def test_the_default_time_limit_follows_priority_and_duration(manager, options, seconds):
    assert zerogpu_decorator(limits, **options)() == (seconds, 0)


def test_a_ceiling_is_the_default_cap_and_is_never_applied_silently(monkeypatch):
    monkeypatch.setenv("GPU_DASH_LOW_MEMORY_MB", "512")

    assert zerogpu_decorator(limits, priority="low")() == (60, 512)
    with pytest.raises(SettingsError, match="memory_mb=513 is above the 512 MB ceiling of low priority"):
        zerogpu_decorator(limits, priority="low", memory_mb=513)


def first(gpu_context, a, b=2):
    return a, b, gpu_context.priority


def middle(a, gpu_context=None, b=2):
    return a, b, gpu_context.priority


def last(a, b=2, gpu_context: GPUContext = None):
    return a, b, gpu_context.priority


def keyword(a, b=2, *, gpu_context):
    return a, b, gpu_context.priority


def positional(a, b=2, gpu_context=None, /):
    return a, b, gpu_context.priority


@pytest.mark.parametrize("function", [first, middle, last, keyword, positional])
def test_gpu_context_is_given_wherever_it_stands_and_callers_never_see_it(manager, function):
    decorated = zerogpu_decorator(function, priority="low")

    assert list(inspect.signature(decorated).parameters) == ["a", "b"]
    assert "gpu_context" not in decorated.__annotations__
    assert (decorated(1), decorated(1, 3)) == ((1, 2, "low"), (1, 3, "low"))


def test_the_context_describes_the_call(manager):
    @zerogpu_decorator(time_limit=30, memory_mb=64)
    def describe(gpu_context):
        time.sleep(0.05)
        assert current_context() is gpu_context
        assert 0.05 <= gpu_context.elapsed_time < 30 and 0 < gpu_context.remaining_time <= 29.95
        assert gpu_context.start_time <= time.time() and not gpu_context.cancelled
        return gpu_context.device, gpu_context.device_id, gpu_context.is_gpu, gpu_context.memory_allocated

    assert describe() == (("cuda:0", 0, True, 64) if environment.is_emulated() else ("cpu", None, False, 64))
    assert current_context() is None


def test_a_generator_stays_a_generator_and_starts_at_its_first_step(manager):
    @zerogpu_decorator
    def letters(word, gpu_context):
        yield from word

    stream = letters("abc")

    assert inspect.isgeneratorfunction(letters)
    assert manager.get_statistics()["total_requests"] == 0
    assert list(stream) == ["a", "b", "c"]
    assert outcomes(manager) == ["ok"]


def test_each_item_is_seen_as_it_was_when_it_was_yielded(manager):
    @zerogpu_decorator
    def growing():
        items = []
        for number in range(3):
            items.append(number)
            yield items

    assert [(time.sleep(0.02), len(items))[1] for items in growing()] == [1, 2, 3]


def test_a_stream_stays_on_one_thread(manager):
    @zerogpu_decorator
    def threads():
        for _ in range(5):
            yield threading.get_ident()

    assert len(set(threads())) == 1


def test_closing_a_stream_cancels_it_and_raises_nothing(manager):
    @zerogpu_decorator
    def endless(gpu_context):
        try:
            while True:
                yield time.sleep(0.01)
        finally:
            Path("seen").write_text(str(gpu_context.cancelled))

    stream = endless()
    next(stream)
    stream.close()

    assert outcomes(manager) == ["cancelled"]
    everything_comes_back(manager)
    assert Path("seen").read_text() == "True"


def test_an_error_reaches_the_caller_as_it_would_from_spaces_and_the_record_has_the_detail(manager):
    @zerogpu_decorator
    def broken(prompt):
        raise KeyError(prompt)

    with pytest.raises(gr.Error if environment.is_emulated() else KeyError) as caught:
        broken("a private prompt")

    assert str(caught.value) == ("'KeyError'" if environment.is_emulated() else "'a private prompt'")
    (record,) = manager.recent_calls()
    assert (record.outcome, record.error_type, record.error) == ("error", "KeyError", "'a private prompt'")
    assert "raise KeyError(prompt)" in record.traceback and "private" not in record.traceback
    everything_comes_back(manager)


def test_a_nested_call_runs_inline_and_makes_no_record(manager):
    inner = zerogpu_decorator(lambda gpu_context: gpu_context, time_limit=1)
    items = zerogpu_decorator(lambda gpu_context: (yield gpu_context))

    @zerogpu_decorator(name="outer")
    def outer(gpu_context):
        with manager.acquire_resources() as acquired:
            return inner() is next(items()) is acquired is gpu_context

    requests = environment.is_emulated() and scheduler_state()["requests"]
    assert outer() is True
    assert [record.function for record in manager.recent_calls()] == ["outer"]
    assert not environment.is_emulated() or scheduler_state()["requests"] == requests + 1


def test_a_function_that_catches_its_errors_can_mark_the_call_failed(manager):
    @zerogpu_decorator
    def polite(gpu_context):
        gpu_context.mark_failed("no face found")
        return "Sorry."

    assert polite() == "Sorry."
    (record,) = manager.recent_calls()
    assert (record.outcome, record.error) == ("error", "no face found")


def test_our_errors_are_toasts_too_and_survive_pickling(manager):
    with pytest.raises(TimeLimitExceeded) as caught:
        zerogpu_decorator(lambda: eventually(lambda: False), time_limit=0.05)()

    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, gr.Error) and isinstance(error, GPUDashError)
        short_id = manager.recent_calls()[0].id[:8]
        assert (
            error.message == f"This request ran past its 0.05 s time limit and was stopped. (call {short_id})"
        )
        assert "time_limit=" in str(error)
