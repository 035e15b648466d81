"""The reference is complete, the links lead somewhere, and the samples work."""

import dataclasses
import inspect
import json
import re
import shlex
import shutil
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gradio as gr
import httpx
import pytest
import yaml
from support.machine import SMALL
from support.processes import ROOT, run

import gpu_dash
from gpu_dash import CallRecord, GPUContext, GPUResourceManager, Settings, cli, zerogpu_decorator
from gpu_dash.core.records import OUTCOMES
from gpu_dash.dashboard import prometheus
from gpu_dash.insights.advice.reports import KINDS
from gpu_dash.jobs.scripts import Header, read_header

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = (ROOT / "docs/reference.md").read_text()


def first_cells(text):
    return {
        name
        for cell in re.findall(r"^\| (.*?) \|", text, re.MULTILINE)
        for name in re.findall(r"`(\w+)", cell)
    }


def section(title):
    return re.search(rf"^## `?{title}`?\n(.*?)(?=^## |\Z)", REFERENCE, re.MULTILINE | re.DOTALL)[1]


def members(kind):
    return {name for name in vars(kind) if not name.startswith("_")}


@pytest.mark.parametrize(
    ("title", "names"),
    [
        ("zerogpu_decorator", set(inspect.signature(zerogpu_decorator).parameters) - {"function"}),
        ("GPUContext", members(GPUContext)),
        ("GPUResourceManager", members(GPUResourceManager)),
        ("CallRecord", {field.name for field in dataclasses.fields(CallRecord)}),
        ("Settings", {field.name for field in dataclasses.fields(Settings)}),
    ],
)
def test_the_reference_lists_each_name_and_no_other(title, names):
    assert first_cells(section(title)) == names


def test_it_has_every_public_name_and_statistic_and_other_pages_every_outcome_and_advice(manager):
    for name in [*gpu_dash.__all__, *manager.get_statistics()]:
        assert re.search(rf"`{name}\b", REFERENCE), name
    assert first_cells((ROOT / "docs/failures.md").read_text()) >= set(OUTCOMES) - {"ok"}
    assert first_cells((ROOT / "docs/quota.md").read_text()) >= set(KINDS)


def test_it_lists_every_command_with_its_options():
    (commands,) = (action.choices for action in cli.make_parser()._actions if action.choices)
    rows = re.findall(r"^\| \[`(\w+)`.*\| (`-.*) \|$", section("Commands"), re.MULTILINE)
    assert {name: set(re.findall("`(.*?)`", flags)) for name, flags in rows} == {
        name: set(parser._option_string_actions) - {"-h", "--help"} for name, parser in commands.items()
    }


def test_it_lists_every_metric(machine, tmp_path):
    machine.has(SMALL._replace(sensors=2))
    manager = machine.manager(archive_dir=tmp_path / "bucket")
    zerogpu_decorator(len, manager=manager)("")
    manager._engine.history.save()
    served = re.findall(
        r"^# TYPE gpu_dash_(\w+)", prometheus.metrics_for(manager._engine).text().decode(), re.MULTILINE
    )
    assert first_cells(section("Metrics")) == {name for name in served if not name.endswith("_created")}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((?!http)(.*?)\)", page.read_text())
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
    assert page == PAGES[0] or f"(docs/{page.name})" in PAGES[0].read_text()


def samples(*languages):
    return [
        pytest.param(code, id=f"{page.stem}-{language}")
        for page in PAGES
        if page.name != "recipes.md"  # test_recipes.py runs these.
        for language, code in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
        if language in languages
    ]


@pytest.mark.torch
@pytest.mark.parametrize("code", samples("python", "diff"))
def test_a_python_sample_runs_and_so_does_each_function_that_it_decorates(code, manager, launch, machine):
    torch = pytest.importorskip("torch")
    if code.startswith("# gpu-dash:"):
        Path("job.py").write_text(code)
        assert read_header(Path("job.py")) == Header(8192, "high", 7200)
        return
    if code.startswith("@pytest"):
        machine.has(SMALL._replace(total_mb=40_000))
        Path("test_sample.py").write_text(f"import pytest\n{code}")
        command = [sys.executable, "-m", "pytest", "-p", "gpu_dash.pytest_plugin"]
        assert "2 passed" in run(command, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")[1]
        return
    if code.startswith("- "):
        code = "\n".join(line[2:] for line in code.splitlines() if not line.startswith("-"))
    demo = SimpleNamespace(launch=partial(launch, gr.Interface(str, "text", "text", flagging_mode="never")))
    names = dict.fromkeys(["model", "cpu_model", "gpu_model"], torch.nn.Identity())
    names |= {"load_model": torch.nn.Identity, "torch": torch, "gr": gr, "demo": demo}
    names |= {name: getattr(gpu_dash, name) for name in gpu_dash.__all__}
    exec(code, names)

    for name in manager._engine.registry.specs:
        parameters = inspect.signature(names[name]).parameters
        names[name](*("a cat" if given in ("prompt", "text") else torch.ones(1) for given in parameters))
    assert [record.outcome for record in manager.recent_calls()] == ["ok"] * code.count("@zerogpu_decorator")


@pytest.mark.parametrize("code", samples("toml"))
def test_each_value_of_a_settings_sample_is_read(code):
    Path("gpu_dash.toml").write_text(code)
    written = tomllib.loads(code)
    for block in written.pop("changes", []):
        written |= block

    read = json.dumps({name: getattr(Settings(), name) for name in written})
    assert written and json.loads(read) == written


SIGN_IN, WORKFLOW, SCRAPE_JOB, FOR_A_PRIVATE_SPACE = (sample.values[0] for sample in samples("yaml"))


def test_the_scheduled_commands_exist_and_the_workflow_keeps_their_state():
    steps = yaml.safe_load(WORKFLOW)["jobs"]["status"]["steps"]
    lines = re.findall(r"(?:\*|run:) gpu-dash (status [^>\n]*)", (ROOT / "docs/alerts.md").read_text())
    from_cron, from_workflow = (cli.make_parser().parse_args(shlex.split(line)) for line in lines)

    assert from_cron.notify and from_workflow.notify and steps[-1]["if"] == "always()"
    assert [step["with"]["path"] for step in steps if "cache" in step.get("uses", "")] == [
        from_workflow.home
    ] * 2


def test_a_private_spaces_hub_token_leaves_the_authorization_header_to_us():
    added = yaml.safe_load(FOR_A_PRIVATE_SPACE)

    assert list(added["http_headers"]) == ["X-HF-Authorization"] and added["follow_redirects"] is False


def test_the_sign_in_sample_is_what_the_demo_uses():
    sample = yaml.safe_load(SIGN_IN)
    front_matter = yaml.safe_load(PAGES[0].read_text().split("---\n")[1])

    assert sample == {key: value for key, value in front_matter.items() if key.startswith("hf_oauth")}


def test_the_prometheus_sample_is_valid_and_scrapes_the_metrics(launch, monkeypatch):
    (job,) = yaml.safe_load(SCRAPE_JOB)["scrape_configs"]
    monkeypatch.setenv("GPU_DASH_TOKEN", "sesame")
    demo = gr.Interface(str, "text", "text", flagging_mode="never")
    url = launch(demo, app_kwargs={"routes": gpu_dash.routes()}).rstrip("/") + job["metrics_path"]

    assert "credentials_file" in job["authorization"]  # Prometheus sends that file as a bearer token.
    assert "gpu_dash_health" in httpx.get(url, headers={"Authorization": "Bearer sesame"}).text
    if shutil.which("promtool") is None:
        pytest.skip("no promtool on PATH: install Prometheus")
    Path("prometheus.yml").write_text(SCRAPE_JOB)
    status, output = run(["promtool", "check", "config", "--syntax-only", "prometheus.yml"])
    assert status == 0, output


@pytest.mark.parametrize("code", samples("sh"))
def test_the_commands_of_a_shell_sample_exist(code):
    for words in (shlex.split(line.partition(" > ")[0], comments=True) for line in code.splitlines()):
        if words[:1] == ["gpu-dash"]:
            assert cli.make_parser().parse_args(words[1:]).run
        elif words[:1] == ["make"]:
            assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()
        else:
            assert words[0] in ("pip", "python", "pytest", "hf", "cp", "cd", "export")
        ours = [word for word in words if word.startswith("tests/") or word in ("app.py", "requirements.txt")]
        assert [path for path in ours if not (ROOT / path).exists()] == []
