"""Each private name of Gradio and `spaces` that we use is still where we look for it."""

import importlib.util
import inspect
import re

import pytest
from support.processes import ROOT
from support.visitor import Visit

from gpu_dash.compat import spaces_errors
from gpu_dash.compat.private_names import private_name

LOCAL_CONTEXT = [
    ("gradio.context", f"LocalContext.{name}")
    for name in ("request", "blocks", "event_id", "in_event_listener", "progress")
]


def names_in(module):
    return re.findall(r'private_name\(\s*"([\w.]+)",\s*"([\w.]+)"', (ROOT / "gpu_dash" / module).read_text())


@pytest.mark.everywhere
@pytest.mark.parametrize(
    ("module", "path"),
    names_in("compat/gradio_internals.py") + names_in("compat/gradio_server.py") + LOCAL_CONTEXT,
)
def test_gradios_names(module, path):
    import gradio as gr

    with gr.Blocks():
        assert private_name(module, path, "a test") is not None


def test_the_queue_has_what_stop_and_workers_use():
    import gradio as gr

    queue = gr.Blocks()._queue
    assert (queue.active_jobs, queue.event_analytics) == ([], {})
    assert not queue._asyncio_tasks
    assert callable(queue.set_progress) and callable(queue.log_message)


@pytest.mark.parametrize(("module", "path"), names_in("compat/gradio_queue.py"))
def test_the_methods_of_the_queue_that_we_wrap(module, path):
    assert callable(private_name(module, path, "a test"))


def test_the_queue_has_what_waits_and_refusals_use(launch):
    import gradio as gr

    def look(text, request: gr.Request):
        queue = demo._queue
        ((event,),) = filter(None, queue.active_jobs)
        line = queue.event_queue_per_concurrency_id[event.concurrency_id]
        (started_at,) = line.start_times_per_fn[event.fn]
        assert (line.queue, event.fn.fn, request.username) == ([], look, None)
        assert event.request is request.request
        assert queue.event_analytics[event._id]["time"] <= started_at
        session = queue.server_app.get_blocks().state_holder.session_data[event.data.session_hash]
        assert session.blocks_config.fns[event.data.fn_index].fn is demo.fns[event.data.fn_index].fn is look
        assert list(inspect.signature(queue.push).parameters) == ["body", "request", "username"]
        return text

    with gr.Blocks() as demo:
        gr.Button().click(look, gr.Textbox(), gr.Textbox(), api_name="look")
    assert Visit(launch(demo), "look", "hi").seen().get("result") == ["hi"]


def test_blocks_have_startup_events():
    import gradio as gr

    assert gr.Blocks().extra_startup_events == []


@pytest.mark.zerogpu
@pytest.mark.parametrize(
    ("module", "path"),
    sorted({*names_in("compat/spaces_internals.py"), *names_in("compat/spaces_requests.py")}),
)
def test_the_names_of_spaces(module, path):
    if ".torch." in module and not importlib.util.find_spec("torch"):
        module, path = "spaces.zero.torch", "patch"  # Without torch the rest cannot be imported.
    assert private_name(module, path, "a test") is not None


@pytest.mark.zerogpu
@pytest.mark.parametrize("mark", [mark for mark, _ in spaces_errors._REFUSALS])
def test_the_client_still_words_its_refusals_as_we_match_them(mark):
    from spaces.zero import api, client, wrappers

    is_expected = mark != "ZeroGPU pending credits exceeded" or hasattr(
        api, "ApproveResult"
    )  # Not in 0.50.0.
    assert (mark in inspect.getsource(client) + inspect.getsource(wrappers)) == is_expected


def test_a_missing_name_costs_one_warning(caplog):
    assert [private_name("gradio", "Moved.away", "the weather") for _ in range(2)] == [None, None]
    assert caplog.text.count("runs without the weather") == 1
