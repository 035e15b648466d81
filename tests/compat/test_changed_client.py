"""The platform picks the release of `spaces`. A private name that changes costs a feature, never a call."""

import sys

import pytest
from support.processes import EMULATE, NO_TORCH, python
from support.waiting import everything_comes_back

from gpu_dash import zerogpu_decorator
from gpu_dash.compat import private_names, spaces_internals


def change_for_us(monkeypatch, module, name, change):
    """Change a function for our callers alone, as a release changes its own callers along with it."""
    real = getattr(sys.modules[module], name, None)

    def changed(*args, **kwargs):
        is_ours = sys._getframe(1).f_globals["__name__"].startswith("gpu_dash")
        return change(*args, **kwargs) if is_ours else real(*args, **kwargs)

    monkeypatch.setattr(sys.modules[module], name, changed, raising=False)


CHANGES = {
    "signature": lambda first, second, third: None,
    "raises": lambda *args: 1 / 0,
    "type": lambda *args: object(),
}


@pytest.mark.zerogpu
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize(
    ("names", "requested_s", "size"),
    [
        (["client.get_duration_seconds"], 30, "large"),
        (["client.get_duration_seconds", "config.get_config"], None, "large"),
        (["default_gpu_size"], 30, None),
    ],
)
def test_a_changed_function_costs_only_its_own_field(manager, monkeypatch, names, requested_s, size, change):
    for name in names:
        change_for_us(monkeypatch, *f"spaces.zero.{name}".rsplit(".", 1), change)

    assert zerogpu_decorator(len, duration=20)("abc") == 3

    (record,) = manager.recent_calls()
    assert (record.outcome, record.requested_s, record.size) == ("ok", requested_s, size)
    everything_comes_back(manager)


@pytest.mark.zerogpu
@pytest.mark.parametrize(
    ("duration_s", "size", "requested_s"), [(None, None, 90), (5, "large", 8), (5, "xlarge", 5)]
)
def test_a_release_with_no_function_for_it_gives_the_same_reservation(
    monkeypatch, logged_here, duration_s, size, requested_s
):
    monkeypatch.delattr("spaces.zero.client.get_duration_seconds", raising=False)

    assert spaces_internals.requested_seconds(duration_s, size) == requested_s
    assert not logged_here()


@pytest.mark.zerogpu
def test_a_function_that_raises_is_warned_of_once(monkeypatch, caplog):
    monkeypatch.setattr(private_names, "_lost_features", set())
    change_for_us(monkeypatch, "spaces.zero.config", "get_config", CHANGES["raises"])

    assert [spaces_internals.gpu_model(), spaces_internals.gpu_model()] == ["", ""]
    assert caplog.text.count("runs without relearning durations") == 1
    assert "ZeroDivisionError" in caplog.text


def test_calls_work_though_the_functions_that_we_wrap_take_new_arguments():
    output = python(
        """
        from spaces.zero import client, decorator
        from gpu_dash import zerogpu_decorator

        make_api, get_event, schedule = client.api_client, client.get_event, client.schedule
        client.api_client = lambda version: make_api()
        client.get_event = lambda version: get_event()

        def new_schedule(*args, **kwargs):
            client.get_event(2)
            return schedule(*args, **kwargs)

        class Client:
            def __getattr__(self, name):
                return getattr(client.api_client(2), name)

        class Cache(dict):
            pop = None

        for function in (schedule, client.allow, client.release):
            names = vars(client) | {"api_client": Client}
            moved = type(function)(function.__code__, names, None, function.__defaults__)
            moved.__kwdefaults__ = function.__kwdefaults__
            setattr(client, function.__name__, moved)
        schedule, client.schedule = client.schedule, new_schedule
        decorator.decorated_cache = Cache()

        print("result", zerogpu_decorator(len)("abc"), *zerogpu_decorator(lambda: (yield 4))())
        """,
        runner=[*EMULATE, "--cold-start=0"],
        **NO_TORCH,
    )

    assert "result 3 4" in output
    assert "runs without reuse of HTTP clients" in output
