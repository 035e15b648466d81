"""The dashboard's actions: what each role may ask for, exports, settings and the cache."""

import asyncio
import csv
import json
import re
import threading
import time
from contextlib import suppress
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.history import call
from support.stats import act, dashboard_for, draw, parts_of, words
from support.waiting import eventually

from benchmarks import traffic
from gpu_dash import zerogpu_decorator
from gpu_dash.core.clock import DAY_S
from gpu_dash.dashboard import cache, live
from gpu_dash.dashboard.api import ACTIONS
from gpu_dash.dashboard.pages import PAGES
from gpu_dash.dashboard.query import BadRequest, Query
from gpu_dash.history import History, Store, export
from gpu_dash.history.rows import Batch

PUBLIC_PAGES = ["overview", "calls", "failures", "functions", "resources"]


def test_a_public_viewer_gets_figures_but_no_error_visitor_or_call_id(manager):
    store, dashboard = manager._engine.history.store(), dashboard_for(manager)
    store.add(
        Batch(
            [
                call(f"{n:08x}feedf00d", visitor="c0ffee" * 2, run_s=1)._replace(predicted_s=1)
                for n in range(30)
            ]
        )
    )
    with suppress(ValueError):
        zerogpu_decorator(lambda text: int(text), name="transcribe", duration="auto")("private words")
    failed = manager.recent_calls()[0].id
    act(dashboard, query="page=calls")  # What a maintainer was shown must not come from the cache.

    answers = {name: act(dashboard, token="", query=f"page={name}") for name in PAGES}

    assert [name for name, answer in answers.items() if answer["status"] == 200] == PUBLIC_PAGES
    assert all("transcribe" in parts_of(answers[name])["page"] for name in PUBLIC_PAGES)
    private = rf"private words|ValueError|test_actions\.py|c0ffee|feedf00d|{failed}|[?;](call|group)=|Export"
    assert not re.search(private, json.dumps(answers))
    for query in (f"call={failed}", "search=private", "visitor=c0ffee", "group=1"):
        answer = act(dashboard, token="", query=f"page=calls&{query}")
        assert answer["status"] == 403 and list(answer["parts"]) == ["access"]
    body = {"format": "csv", "edits": {"max_waiting": 1}}
    assert [name for name in ACTIONS if act(dashboard, name, token="", **body)["status"] != 403] == ["view"]
    assert manager.settings.max_waiting == 24


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("range=1y", "range must be one of 15m, 1h"),
        ("sort=size", "sort must be one of newest"),
        ("since=5", "until must be a time"),
        ("since=nan&until=inf", "since must be a time"),
        ("since=9&until=9", "must begin before it ends"),
        ("search=" + "x" * 301, "search is longer than 300"),
    ],
)
def test_a_bad_query_is_refused_with_its_cause(query, cause):
    with pytest.raises(BadRequest, match=cause):
        Query.parse(query)


def test_any_query_gets_a_page_or_a_refusal(manager):
    traffic.fill(manager._engine.history.store(), 200, time.time() - DAY_S, time.time(), error_text=True)
    times = st.one_of(st.integers(0, 2**33), st.floats(0, 2**33), st.floats(time.time() - 99, time.time()))
    texts = dict.fromkeys(
        ["function", "outcome", "source", "visitor", "group", "search", "after", "earlier", "call"], st.text()
    )

    @settings(max_examples=60, deadline=None, derandomize=True, database=None)
    @given(
        st.fixed_dictionaries({"page": st.sampled_from(list(PAGES))}, optional=texts),
        st.lists(times, min_size=2, max_size=2, unique=True).map(sorted) | st.just([]),
        st.sampled_from(["UTC", "America/St_Johns", "Pacific/Apia", "../etc", None]),
    )
    def check(values, ends, zone):
        query = urlencode(values | dict(zip(["since", "until"], ends, strict=False)))
        assert draw(manager, query, zone=zone)["verdict"]
        assert Query.parse(Query.parse(query).link()) == Query.parse(query)._replace(
            after=None, earlier=None, call=None
        )

    check()


def exported(dashboard, query):
    answers = [act(dashboard, "export", query=query, format="csv")]
    while answers[-1]["next"]:
        answers.append(act(dashboard, "export", query=answers[-1]["next"], format="csv"))
    return answers, list(csv.DictReader("".join(each["text"] for each in answers).splitlines(keepends=True)))


def test_an_export_holds_exactly_the_selection(manager, monkeypatch):
    monkeypatch.setattr(export, "PAGE", 20)
    store, now = manager._engine.history.store(), time.time()
    traffic.fill(store, 900, now - 3 * DAY_S, now)
    since, until = now - 2.5 * DAY_S, now - DAY_S
    chats = [
        c for c in store.calls_after(since, "", 10**6, "chat") if c.started_at < until and c.outcome == "ok"
    ]

    answers, rows = exported(dashboard_for(manager), f"since={since}&until={until}&function=chat&outcome=ok")

    assert [(row["id"], float(row["run_s"])) for row in rows] == [(c.id, c.run_s) for c in chats]
    assert len(answers) > 2 and not any(answer["is_partial"] for answer in answers)
    assert act(dashboard_for(manager), "export", format="xml")["error"] == "format must be csv or jsonl."


def test_an_export_during_a_restore_says_that_it_is_partial(manager, monkeypatch):
    monkeypatch.setattr(History, "is_restoring", True)

    assert exported(dashboard_for(manager), "")[0][0]["is_partial"]


def test_a_change_of_settings_shows_at_once_with_the_lines_to_keep_it(manager):
    zerogpu_decorator(len, name="count")
    dashboard = dashboard_for(manager)
    before = parts_of(act(dashboard, query="page=settings"))["page"]

    refusal = act(dashboard, "change_settings", edits={"max_waiting": "9", "max_wait_s": "soon"})
    act(
        dashboard, "change_settings", edits={"functions": {"count": {"time_limit": "2m"}}, "max_waiting": "3"}
    )
    after = parts_of(act(dashboard, query="page=settings"))["page"]

    assert re.search(r'"max_concurrent"\s+value="3"', before) and "Keep these changes" not in before
    assert refusal["status"] == 400 and "max_wait_s must be a number of seconds" in refusal["error"]
    assert "max_waiting = 3" in after and "max_waiting changed while running" in words(after)


def test_viewers_share_one_drawing_and_are_not_sent_it_twice(manager, monkeypatch):
    monkeypatch.setattr(cache, "FRESH_S", 600)
    drawings, dashboard = [], dashboard_for(manager)
    monkeypatch.setitem(
        PAGES, "calls", PAGES["calls"]._replace(draw=lambda view: drawings.append(view) or "drawn")
    )

    first, second = (act(dashboard, query="page=calls")["parts"] for _ in range(2))
    have = {name: part["version"] for name, part in first.items()}

    assert first == second and len(drawings) == 1
    assert act(dashboard, query="page=calls", have=have)["parts"] == {}


def test_the_verdict_and_live_calls_show_while_the_disk_hangs(manager, monkeypatch):
    stalled, freed = threading.Event(), threading.Event()
    monkeypatch.setattr(cache, "WAIT_S", 0.05)
    monkeypatch.setattr(live, "SLOW_WRITE_S", 0)
    monkeypatch.setattr(Store, "add", lambda *_: (stalled.set(), freed.wait()))
    try:
        zerogpu_decorator(len)("")
        stalled.wait()
        parts = draw(manager)
    finally:
        freed.set()

    assert "Healthy" in parts["verdict"] and "has kept a write waiting" in parts["warnings"]
    assert "cannot be read right now" in parts["page"] and 'data-part="running"' in parts["page"]


def test_a_driver_that_hangs_keeps_one_thread_and_the_verdict_stays_current(manager, monkeypatch):
    dashboard, answered, asked = dashboard_for(manager), threading.Event(), []
    monkeypatch.setattr(cache, "WAIT_S", 0.05)
    monkeypatch.setattr(cache, "FRESH_S", 0)
    monkeypatch.setattr(live, "devices", lambda _: asked.append(1) or str(answered.wait(30)))
    try:
        assert "not answering" in parts_of(act(dashboard))["devices"]
        zerogpu_decorator(len)("")
        assert all("Healthy" in parts_of(act(dashboard))["verdict"] for _ in range(3))
        assert eventually(lambda: asked) == [1]
    finally:
        answered.set()


def test_a_costly_page_is_reused_while_it_is_in_view_and_drawn_again_when_a_viewer_returns(monkeypatch):
    now, drawn = [0.0], []
    clock = SimpleNamespace(monotonic=lambda: now[0], thread_time=lambda: len(drawn) / 2)
    monkeypatch.setattr(cache, "time", clock)
    pages = cache.ThreadedCache()

    def drawn_at(at):
        now[0] = at
        entry = pages.request("page", lambda: drawn.append(at) or str(at), revision=at)
        return asyncio.run(cache.wait_for(entry)).html

    assert [drawn_at(at) for at in (0, 1, 2, 3, 4, 5, 10, 11)] == ["0"] + ["1"] * 5 + ["10"] * 2


def test_one_slow_drawing_does_not_delay_the_next(monkeypatch):
    now, cpu_s = [0], [0.0]
    monkeypatch.setattr(
        cache, "time", SimpleNamespace(monotonic=lambda: now[0], thread_time=lambda: cpu_s[0])
    )
    pages = cache.ThreadedCache()

    def draw_page():
        cpu_s[0] += 0.5 if now[0] in (0, 3) else 0.001
        return str(now[0])

    for at in range(6):
        now[0] = at
        assert asyncio.run(cache.wait_for(pages.request("page", draw_page, revision=at))).html == str(at)
