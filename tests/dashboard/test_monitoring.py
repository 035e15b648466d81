"""The routes for health and metrics, and the Grafana dashboard."""

import json
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import gradio as gr
import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.history import record
from support.machine import SMALL
from support.processes import ROOT, run
from support.shapes import blocks
from support.stats import draw, words

from gpu_dash import Settings, routes, zerogpu_decorator
from gpu_dash.core.records import CallDetails
from gpu_dash.dashboard import prometheus
from gpu_dash.insights import advice


def call(text, times=1, **options):
    for _ in range(times):
        with suppress(ValueError, gr.Error):
            zerogpu_decorator(lambda text: int(text), **{"name": "parse"} | options)(text)


@pytest.fixture
def get(launch, manager, tmp_path):
    url = launch(blocks(str), app_kwargs={"routes": routes()})
    bearer = {"Authorization": f"Bearer {(tmp_path / 'home/token').read_text()}"}
    return lambda route, headers=bearer: httpx.get(f"{url}gradio_api/gpu-dash/{route}", headers=headers)


def samples(response):
    families = text_string_to_metric_families(response.raise_for_status().text)
    return {(s.name, *sorted(s.labels.values())): s.value for family in families for s in family.samples}


def test_health_gives_anyone_one_word_and_503_while_failing(get):
    seen = []
    for text, times in (("1", 0), ("1", 1), ("x", 3), ("x", 2)):
        call(text, times)
        seen.append(((response := get("health", {})).status_code, response.text))

    assert seen == [(200, "idle"), (200, "healthy"), (200, "degraded"), (503, "failing")]


def test_metrics_need_the_token_as_a_bearer_header(get, tmp_path):
    token = (tmp_path / "home/token").read_text()
    call("1")

    for response in (
        get("metrics", {}),
        get(f"metrics?token={token}", {}),
        get("metrics", {"Authorization": token}),
    ):
        assert response.status_code == 401 and "parse" not in response.text


@pytest.mark.everywhere
def test_metrics_count_each_call_once(get, manager):
    call("1", 2)
    get("metrics")
    call("x")

    found = samples(get("metrics"))

    assert [found["gpu_dash_calls_total", outcome, "parse"] for outcome in ("ok", "error", "busy")] == [
        2,
        1,
        0,
    ]
    assert found["gpu_dash_run_seconds_bucket", "600.0", "parse"] == 3
    assert (
        found["gpu_dash_health", "healthy"] == 1 and found["gpu_dash_device_memory_size_bytes", "cpu"] > 2**28
    )
    requested_s = sum(record.requested_s or 0 for record in manager.recent_calls())
    assert found.get(("gpu_dash_gpu_requested_seconds_total", "parse"), 0) == requested_s


def test_the_metric_the_tab_and_the_advice_agree_on_the_time_held(manager):
    engine, on_gpu = manager._engine, {"device": "cuda:0", "size": "large", "requested_s": 90}
    metrics = prometheus.metrics_for(engine)
    details = CallDetails()
    vars(details).update(overhead_s=0.5, setup="a", duration_kind="default", duration_scale=1.5)
    for number in range(40):
        engine.history.add(record(number, startup_s=1, run_s=2, cold=True, **on_gpu), details)
    store = engine.history.store()

    evidence = [item.evidence for item in advice.report(store, advice.App(Settings(), True)).advice]

    assert b'gpu_dash_gpu_held_seconds_total{function="f"} 140.0' in metrics.text()
    assert "GPU seconds held 140 " in words(draw(manager)["page"])
    assert "40 completed calls held the GPU for 3.5 s on average" in evidence[0]


def test_labels_are_bounded_and_promtool_finds_no_fault(get):
    call("1", name='a "quoted"\nname \\ {x="y"}')
    for number in range(prometheus.MAX_FUNCTIONS + 9):
        call("1", name=f"function {number}")

    response = get("metrics")

    found = samples(response)
    assert found["gpu_dash_calls_total", prometheus.OTHER, "ok"] == 10
    assert found["gpu_dash_run_seconds_count", 'a "quoted"\nname \\ {x="y"}'] == 1
    if shutil.which("promtool") is None:
        pytest.skip("no promtool on PATH: install Prometheus")
    checked = subprocess.run(["promtool", "check", "metrics"], input=response.content, capture_output=True)
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, b"")


def test_on_a_space_every_series_names_its_replica_and_keeps_its_name(get, manager, monkeypatch):
    call("1")
    local = samples(get("metrics"))
    monkeypatch.setenv("SPACE_ID", "me/demo")

    families = text_string_to_metric_families(prometheus.metrics_for(manager._engine).text().decode())

    on_space, (record,) = [s for family in families for s in family.samples], manager.recent_calls()
    assert {s.labels["replica"] for s in on_space} == {record.id[8:]}
    assert {s.name for s in on_space} == {key[0] for key in local}
    assert local[("gpu_dash_info", *sorted([record.deploy, record.id[8:]]))] == 1
    assert local["gpu_dash_calls_total", "ok", "parse"] == 1


def values_of(key, tree):
    if isinstance(tree, dict):
        yield from [tree[key]] if key in tree else ()
        tree = list(tree.values())
    for branch in tree if isinstance(tree, list) else ():
        yield from values_of(key, branch)


def test_every_query_of_the_grafana_dashboard_parses_and_names_what_exists(machine, tmp_path, monkeypatch):
    dashboard = json.loads((ROOT / "examples/grafana.json").read_text())
    queries = [
        query.replace("$__rate_interval", "5m").replace("$__range", "1h")
        for query in values_of("expr", dashboard)
    ]
    menus = [
        re.fullmatch(r"label_values\((.*), (\w+)\)", each) for each in values_of("definition", dashboard)
    ]
    queries += [f"count by ({menu[2]}) ({menu[1]})" for menu in menus]
    machine.has(SMALL._replace(sensors=2))
    manager = machine.manager(archive_dir=tmp_path / "bucket")
    on_gpu = {"device": "cuda:0", "requested_s": 90, "queue_s": 1, "peak_memory_mb": 5}
    manager._engine.start()
    manager._engine.history.add(record(1, startup_s=1, run_s=2, cold=True, **on_gpu), CallDetails())
    manager._engine.history.save()
    monkeypatch.setenv("SPACE_ID", "me/demo")
    families = text_string_to_metric_families(prometheus.metrics_for(manager._engine).text().decode())
    labels = {s.name: {*s.labels, "job", "instance"} for family in families for s in family.samples}

    assert len(queries) > len(dashboard["panels"]) > 10
    for query in queries:
        names = set(re.findall(r"gpu_dash_\w+", query))
        used = re.findall(r"(\w+)[=!]~?\"", query) + re.findall(
            r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))
        )
        assert names and names <= labels.keys(), query
        assert all(set(used) <= labels[name] for name in names), query
    if shutil.which("promtool") is None:
        pytest.skip("no promtool on PATH: install Prometheus")
    rules = [{"record": f"query{number}", "expr": query} for number, query in enumerate(queries)]
    Path("rules.json").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    status, output = run(["promtool", "check", "rules", "rules.json"])
    assert status == 0 and f"{len(queries)} rules found" in output, output
