"""A failure of ZeroGPU's own, before the function begins, is named as one and leads to the fallback."""

import os
import signal

import gradio as gr
import httpx
import pytest
from support.waiting import everything_comes_back

from gpu_dash import zerogpu_decorator

pytestmark = pytest.mark.zerogpu


def scheduler_answers(status):
    def arrange(monkeypatch):
        from spaces.zero import api

        monkeypatch.setattr(api.APIClient, "schedule", lambda *_, **__: (status, api.ScheduleMetadata()))

    return arrange


def scheduler_is_down(monkeypatch):
    def refuse(*_, **__):
        raise httpx.ConnectError("Connection refused")

    monkeypatch.setattr("spaces.zero.api.APIClient.schedule", refuse)


def cuda_fails_with(error):
    def fail(uuid):
        raise error

    return lambda monkeypatch: monkeypatch.setattr("spaces.zero.torch.init", fail)


FAILURES = {
    "expired token": (scheduler_answers(httpx.codes.UNAUTHORIZED), "Expired ZeroGPU proxy token"),
    "server error": (scheduler_answers(httpx.codes.BAD_GATEWAY), "502"),
    "no scheduler": (scheduler_is_down, "Connection refused"),
    "no CUDA": (cuda_fails_with(RuntimeError("No CUDA GPUs are available")), "could not start a worker"),
}


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(("arrange", "said"), FAILURES.values(), ids=FAILURES)
def test_it_is_named_and_the_fallback_runs(manager, monkeypatch, arrange, said, streams):
    def plain():
        return ["gpu"]

    def stream():
        yield "gpu"

    function, fallback = (stream, lambda: "cpu") if streams else (plain, lambda: ["cpu"])
    arrange(monkeypatch)

    with pytest.raises((gr.Error, RuntimeError, httpx.ConnectError)):
        list(zerogpu_decorator(function, duration=60)())
    assert list(zerogpu_decorator(function, duration=60, fallback=fallback)()) == ["cpu"]

    saved, failed = manager.recent_calls()
    assert (failed.outcome, failed.run_s) == ("platform_error", None) and said in failed.error
    assert (saved.outcome, saved.device, saved.fallback_reason) == ("ok", "cpu", "platform_error")
    everything_comes_back(manager)


def test_weights_that_do_not_fit_are_the_apps_fault(manager, monkeypatch):
    cuda_fails_with(type("OutOfMemoryError", (RuntimeError,), {})())(monkeypatch)

    with pytest.raises(gr.Error):
        zerogpu_decorator(lambda: "gpu", fallback=lambda: "cpu")()

    (record,) = manager.recent_calls()
    assert record.outcome == "out_of_memory" and "weights did not fit" in record.error


def test_a_worker_that_is_killed_as_it_starts_may_have_used_too_much_ram(manager, monkeypatch):
    monkeypatch.setattr("spaces.zero.torch.init", lambda uuid: os.kill(os.getpid(), signal.SIGKILL))

    with pytest.raises(gr.Error):
        zerogpu_decorator(lambda: "gpu", fallback=lambda: "cpu")()

    assert [record.outcome for record in manager.recent_calls()] == ["worker_died"]


def test_the_same_error_inside_the_function_is_the_apps_own(manager):
    def work():
        raise RuntimeError("No CUDA GPUs are available")

    with pytest.raises(gr.Error):
        zerogpu_decorator(work, fallback=lambda: "cpu")()

    (record,) = manager.recent_calls()
    assert (record.outcome, record.fallback_reason) == ("error", None)


def test_the_client_still_gives_errors_from_its_worker_the_title_that_we_match():
    import inspect

    from spaces.zero import wrappers

    from gpu_dash.compat.spaces_errors import WORKER_ERROR_TITLE

    assert f'error("{WORKER_ERROR_TITLE}", res.error_cls)' in inspect.getsource(wrappers)
