"""What is recorded about Gradio's queue: the wait in it, who waits now, and whom it turns away."""

import functools
import re
from pathlib import Path

import gradio as gr
import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.processes import python
from support.shapes import blocks
from support.visitor import Visit
from support.waiting import eventually, outcomes

from gpu_dash import GPUResourceManager, Settings, zerogpu_decorator
from gpu_dash.compat import gradio_queue, private_names
from gpu_dash.dashboard.prometheus import metrics_for
from gpu_dash.history import refusals

everywhere = pytest.mark.everywhere
HAS_SERVER = hasattr(gr, "Server")


def hold(text: str) -> str:
    """Wait for the file `go` if the text is "hold"."""
    if text == "hold":
        Path("running").touch()
        eventually(Path("go").exists, 60)
    return text


def stream(text):
    yield hold(text)
    yield text


def fill(url, api_name="run", waiting=1):
    """Return the visit of one running event, and then those of `waiting` more."""
    first = Visit(url, api_name, "hold")
    eventually(Path("running").exists)
    return [first, *(Visit(url, api_name, "next") for _ in range(waiting))]


def finish(visits):
    Path("go").touch()
    assert all("result" in visit.seen() for visit in visits)


def turn_away(url, api_name="run", **options):
    with pytest.raises(httpx.HTTPStatusError, match="503"):
        Visit(url, api_name, "late", **options)


def queue_waits(manager):
    return [record.queue_s for record in reversed(manager.recent_calls())]


def metric(manager, name, **labels):
    families = text_string_to_metric_families(metrics_for(manager._engine).text().decode())
    samples = (sample for family in families for sample in family.samples)
    return sum(
        s.value for s in samples if s.name == f"gpu_dash_{name}" and labels.items() <= s.labels.items()
    )


@everywhere
@pytest.mark.parametrize("function", [hold, stream])
def test_the_wait_and_the_refusal_are_recorded_with_no_stats_tab(function, manager, launch, clock):
    url = launch(blocks(zerogpu_decorator(function, name="work")).queue(max_size=2))
    clock.stop()
    visits = fill(url)
    clock.advance(5)
    visits.append(Visit(url, "run", "last"))
    clock.advance(2)
    turn_away(url, headers={"x-gradio-user": "app"})
    assert manager._engine.queued_visitors() == [("work", pytest.approx(7)), ("work", pytest.approx(2))]
    assert (metric(manager, "queued_visitors"), manager.get_statistics()["waiting"]) == (2, 0)
    finish(visits)
    *served, refused = manager.recent_calls()
    assert [record.queue_s for record in served] == pytest.approx([2, 7, 0])
    assert [record.wait_s for record in served] == [0, 0, 0]
    assert (refused.outcome, refused.function, refused.source) == ("queue_full", "work", "browser")
    assert (refused.wait_s, refused.queue_s, refused.visitor) == (None, None, served[0].visitor)
    assert re.fullmatch("[0-9a-f]{12}", refused.visitor)
    assert metric(manager, "queue_seconds_sum", function="work") == pytest.approx(9)
    assert (metric(manager, "calls_total", outcome="queue_full"), metric(manager, "queued_visitors")) == (
        1,
        0,
    )


def test_the_wait_counts_once_and_leaves_out_the_handlers_own_time(manager, launch, clock):
    work = zerogpu_decorator(hold)

    def handler(text):
        if text == "next":
            clock.jump(30)
        return work(work(text))

    url = launch(blocks(handler))
    clock.stop()
    visits = fill(url)
    clock.advance(4)
    finish(visits)
    work("from Python")
    assert queue_waits(manager) == pytest.approx([0, None, 4, None, None])
    assert [record.visitor is None for record in manager.recent_calls()] == [True] + 4 * [False]


def test_a_batch_has_the_wait_of_its_oldest_request(manager, launch, clock):
    with gr.Blocks() as demo:
        work = zerogpu_decorator(lambda texts: [list(map(hold, texts))])
        gr.Button().click(work, gr.Textbox(), gr.Textbox(), api_name="run", batch=True)
    url = launch(demo)
    clock.stop()
    visits = fill(url)
    clock.advance(3)
    visits.append(Visit(url, "run", "last"))
    clock.advance(1)
    finish(visits)
    assert queue_waits(manager) == pytest.approx([0, 4])
    assert all(record.visitor for record in manager.recent_calls())


def test_an_event_outside_the_queue_has_a_visitor_and_no_wait(manager, launch):
    with gr.Blocks() as demo:
        gr.Button().click(zerogpu_decorator(hold), gr.Textbox(), gr.Textbox(), api_name="run", queue=False)
    httpx.post(f"{launch(demo)}gradio_api/run/run", json={"data": ["hi"]}, timeout=40).raise_for_status()
    (record,) = manager.recent_calls()
    assert record.queue_s is None and record.visitor is not None


if HAS_SERVER:

    @everywhere
    def test_a_server_is_watched_too(manager, launch, clock):
        server = gr.Server()
        server.api(name="run")(zerogpu_decorator(hold))
        server.close = lambda verbose: served.close(verbose)
        url = launch(server)
        (served,) = [app for app in gr.Blocks.get_instances() if app.local_url == url and app.is_running]
        served._queue.max_size = 1
        clock.stop()
        visits = fill(url)
        turn_away(url)
        clock.advance(3)
        finish(visits)
        assert queue_waits(manager) == pytest.approx([None, 0, 3])


def test_a_refusal_gets_its_handlers_name_and_one_manager(manager, launch):
    other = GPUResourceManager(enable_gpu=False)

    class Model:
        @zerogpu_decorator(name="method", manager=other, priority="high")
        def method(self, text):
            return text

    def plain(text):
        return text

    with gr.Blocks() as demo:
        handlers = {"run": hold, "method": Model().method, "plain": plain}
        handlers["partial"] = functools.partial(zerogpu_decorator(stream, name="partial", manager=other))
        for api_name, handler in handlers.items():
            gr.Button().click(handler, gr.Textbox(), gr.Textbox(), api_name=api_name)
        gr.ChatInterface(
            zerogpu_decorator(lambda text, history: text, name="chat", manager=other), api_name="chat"
        )
    url = launch(demo.queue(max_size=1))
    for engine in (manager._engine, manager._engine, other._engine):
        engine.watch_queue(demo)
    visits = fill(url)
    for api_name in ("method", "partial", "chat", "plain"):
        turn_away(url, api_name)
    assert [visitor.function for visitor in manager._engine.queued_visitors()] == ["hold"]
    assert [record.function for record in manager.recent_calls()] == ["plain"]
    assert [record.function for record in other.recent_calls()] == ["chat", "partial", "method"]
    assert other.recent_calls()[-1].priority == "high"
    finish(visits)


def test_a_refusal_is_recorded_before_any_decorated_call(manager, launch):
    work = zerogpu_decorator(stream)

    def handler(text):
        return list(work(hold(text)))[-1]

    url = launch(blocks(handler).queue(max_size=1))
    visits = fill(url)
    turn_away(url)
    assert [(record.function, record.outcome) for record in manager.recent_calls()] == [
        ("handler", "queue_full")
    ]
    finish(visits)


def test_a_flood_is_counted_exactly_and_makes_no_sessions(manager, launch, clock):
    demo = blocks(zerogpu_decorator(hold)).queue(max_size=1)
    url, count = launch(demo), refusals.BURST + 50
    clock.stop()
    visits = fill(url)
    with httpx.Client(base_url=url, timeout=40) as client:
        for number, index in enumerate([0] * count + [999]):  # The app has no listener 999.
            body = {"data": ["late"], "fn_index": index, "session_hash": f"flood {number}"}
            assert client.post("gradio_api/queue/join", json=body).status_code == 503
    assert len(demo.state_holder.session_data) == 2
    assert metric(manager, "calls_total", outcome="queue_full") == count
    assert outcomes(manager) == ["queue_full"] * (refusals.BURST + 1)
    finish(visits)


def test_visitors_are_told_apart_by_address_and_not_by_token(manager, launch):
    url = launch(blocks(zerogpu_decorator(hold)))
    for address, token in (
        ("203.0.113.7", "a"),
        ("198.51.100.1, 203.0.113.7, 10.0.0.2", "b"),
        ("203.0.113.8", "b"),
    ):
        Visit(url, "run", "hi", headers={"x-forwarded-for": address, "x-ip-token": token}).seen()
    manager.update_settings(count_visitors=False)
    Visit(url, "run", "hi").seen()
    uncounted, other, again, first = (record.visitor for record in manager.recent_calls())
    assert uncounted is None and None is not first == again != other
    manager._engine.history.save()
    assert not any(b"203.0.113" in path.read_bytes() for path in manager.settings.home.glob("history*"))


def test_a_disabled_manager_records_no_refusal(manager, launch):
    disabled = GPUResourceManager(settings=Settings(disable=True))
    demo = blocks(zerogpu_decorator(hold, manager=disabled)).queue(max_size=1)
    disabled._engine.watch_queue(demo)
    visits = fill(url := launch(demo))
    turn_away(url)
    finish(visits)
    assert disabled.recent_calls() == manager.recent_calls() == []


def test_the_first_wait_is_known_if_gradio_is_imported_after_the_decorator():
    printed = python(
        """
        from gpu_dash import get_gpu_manager, zerogpu_decorator
        work = zerogpu_decorator(lambda text: text)
        from support.apps import launching
        from support.shapes import blocks
        from support.visitor import Visit
        with launching() as launch:
            url = launch(blocks(lambda text: work(work(text))))
            Visit(url, "run", "hi").seen()
            Visit(url, "run", "hi").seen()
        print([record.queue_s is not None for record in get_gpu_manager().recent_calls()])
        """
    )
    assert "[False, True, False, True]" in printed


def test_a_changed_queue_costs_one_warning_and_no_call(manager, launch, monkeypatch, caplog):
    def moved(queue, event):
        raise AttributeError("moved")

    monkeypatch.setattr(private_names, "_lost_features", set())
    monkeypatch.setattr(gradio_queue, "_queued_at", moved)
    visits = fill(launch(blocks(zerogpu_decorator(hold))))
    assert manager._engine.queued_visitors() == []
    finish(visits)
    assert queue_waits(manager) == [None, None]
    assert caplog.text.count("runs without the time in Gradio's queue") == 1
