"""One table of apps, each run under bare `spaces.GPU` and under our decorator."""

import re
import shutil

import httpx
import pytest
from support.shapes import CASES, Greeter, blocks
from support.visitor import Visit
from support.waiting import everything_comes_back, outcomes

pytestmark = pytest.mark.everywhere

_under_spaces = {}


class Decorator:
    def __init__(self, decorate, is_ours):
        self._decorate, self.is_ours = decorate, is_ours

    def __call__(self, *function, **options):
        return self._decorate(*function, **options)


def observe(launch, demo, api, data):
    url = launch(demo, mcp_server=True)
    names = [event["api_name"] for event in demo.config["dependencies"]]
    seen = Visit(url, names[api] if isinstance(api, int) else api, *data).seen()
    shutil.rmtree(".gradio", ignore_errors=True)  # Cached examples.
    info, mcp = (httpx.get(f"{url}gradio_api/{page}").raise_for_status() for page in ("info", "mcp/schema"))
    described = {"info": info.text, "mcp": mcp.text}
    # The port, and the ids of components, differ from app to app.
    return (
        seen
        | {"names": names}
        | {k: re.sub(r"(:|parameter_|value_)\d+", "", v) for k, v in described.items()}
    )


@pytest.mark.parametrize(("build", "api", "data", "records", "expected"), CASES)
def test_a_visitor_sees_what_they_would_under_spaces(
    manager, decorate, launch, build, api, data, records, expected
):
    import spaces

    if build not in _under_spaces:
        _under_spaces[build] = observe(launch, build(Decorator(spaces.GPU, False)), api, data)
    seen = observe(launch, build(Decorator(decorate, True)), api, data)

    assert seen == _under_spaces[build]
    assert {key: seen.get(key) for key in expected} == expected
    assert outcomes(manager) == records
    everything_comes_back(manager)


def test_an_argument_may_be_named_duration_which_spaces_cannot_pass_on(decorate):
    assert decorate(lambda duration: duration, duration=lambda duration: duration + 1)(duration=4) == 4


def test_a_callable_object_keeps_the_hints_of_its_call_method(decorate, launch):
    assert Visit(launch(blocks(decorate(Greeter()))), "run", "hi").seen()["result"] == ["hi 127.0.0.1"]
