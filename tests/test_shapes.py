"""One table of handlers and apps, each run under bare `spaces.GPU` and under our decorator."""

import contextlib
import re
import shutil
from functools import partial
from types import SimpleNamespace

import gradio as gr
import httpx
import pytest
from support.apps import RUNNERS, launching, use_own_settings
from support.shapes import APPS, HANDLERS, Greeter, blocks
from support.visitor import Visit
from support.waiting import everything_comes_back, outcomes

from gpu_dash import GPUResourceManager, zerogpu_decorator
from gpu_dash.core import environment

pytestmark = [pytest.mark.everywhere, pytest.mark.filterwarnings("ignore:`enable_queue`")]

_under_spaces = {}


class Decorator:
    def __init__(self, decorate, is_ours):
        self._decorate, self.is_ours = decorate, is_ours

    def __call__(self, *function, **options):
        return self._decorate(*function, **options)


def spaces_gpu():
    import spaces

    return Decorator(spaces.GPU, False)


def api_description(url):
    """Return what API clients and MCP clients are told, without the port and the ids of components."""
    pages = {page: httpx.get(f"{url}gradio_api/{page}").raise_for_status() for page in ("info", "mcp/schema")}
    return {page: re.sub(r"(:|parameter_|value_)\d+", "", answer.text) for page, answer in pages.items()}


@contextlib.contextmanager
def serving_every_handler(gpu):
    with gr.Blocks() as demo:
        for case in HANDLERS:
            gr.Button().click(case.values[0](gpu), gr.Textbox(), gr.Textbox(), api_name=case.id)
    with launching() as launch:
        yield launch(demo, mcp_server=True)


@pytest.fixture(scope="module")
def their_url():
    with serving_every_handler(spaces_gpu()) as url:
        yield url


@pytest.fixture(scope="module", params=RUNNERS)
def ours(request, tmp_path_factory):
    """The `url` and the `manager` of the app that has every handler under our decorator."""
    folder = tmp_path_factory.mktemp("shapes")
    with pytest.MonkeyPatch.context() as patch:
        use_own_settings(patch, folder)
        manager = GPUResourceManager(environment.is_emulated())
    decorate = partial(zerogpu_decorator, isolate=request.param == "process", manager=manager)
    with serving_every_handler(Decorator(decorate, True)) as url:
        yield SimpleNamespace(url=url, manager=manager)
    manager.cleanup_all()
    manager._engine.history.close()


@pytest.mark.parametrize(("build", "records", "expected"), HANDLERS)
def test_a_visitor_sees_the_same_of_a_handler_as_under_spaces(their_url, ours, build, records, expected):
    if build not in _under_spaces:
        _under_spaces[build] = Visit(their_url, build.__name__, "hi").seen()
    earlier = len(outcomes(ours.manager))
    seen = Visit(ours.url, build.__name__, "hi").seen()

    assert seen == _under_spaces[build]
    assert {key: seen.get(key) for key in expected} == expected
    assert outcomes(ours.manager)[earlier:] == records
    everything_comes_back(ours.manager)


def test_api_clients_are_told_the_same_of_every_handler_as_under_spaces(their_url, ours):
    described = api_description(ours.url)

    assert described == api_description(their_url)
    assert all(f'"/{case.id}"' in described["info"] for case in HANDLERS)
    assert "Make text loud." in described["mcp/schema"]


def observe(launch, demo, api, data):
    url = launch(demo, mcp_server=True)
    names = [event["api_name"] for event in demo.config["dependencies"]]
    seen = Visit(url, names[api] if isinstance(api, int) else api, *data).seen()
    shutil.rmtree(".gradio", ignore_errors=True)  # Cached examples.
    return seen | {"names": names} | api_description(url)


@pytest.mark.parametrize(("build", "api", "data", "records", "expected"), APPS)
def test_a_visitor_sees_the_same_of_an_app_as_under_spaces(
    manager, decorate, launch, build, api, data, records, expected
):
    if build not in _under_spaces:
        _under_spaces[build] = observe(launch, build(spaces_gpu()), api, data)
    seen = observe(launch, build(Decorator(decorate, True)), api, data)

    assert seen == _under_spaces[build]
    assert {key: seen.get(key) for key in expected} == expected
    assert outcomes(manager) == records
    everything_comes_back(manager)


def test_an_argument_may_be_named_duration_which_spaces_cannot_pass_on(decorate):
    assert decorate(lambda duration: duration, duration=lambda duration: duration + 1)(duration=4) == 4


def test_a_callable_object_keeps_the_hints_of_its_call_method(decorate, launch):
    assert Visit(launch(blocks(decorate(Greeter()))), "run", "hi").seen()["result"] == ["hi 127.0.0.1"]
