"""Uses a version of gpu_dash from the outside, as the first release's users do, and notes what happens.

Each function takes the folder that holds the `gpu_dash` package to use, and works in the current folder.
Values that differ between runs are replaced by the names of their types.
"""

import contextlib
import csv
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families
from support.history import FORMAT_1
from support.processes import ROOT, environment
from support.servers import loopback
from support.visitor import Visit
from support.waiting import eventually

HERE = Path(__file__).parent
FIRST_RELEASE = HERE / "first_release"
_ROUTES = "gradio_api/gpu-dash"
_TOKEN = {"Authorization": "Bearer an-old-token"}


def _variables(package, **extra):
    return environment(PYTHONPATH=f"{package}:{ROOT}/tests/support/startup", PYTHONUNBUFFERED="1", **extra)


def _python(package, *arguments, **extra):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, env=_variables(package, **extra), timeout=90
    )


def _types(value):
    if isinstance(value, dict):
        return {key: _types(each) for key, each in value.items()}
    if isinstance(value, list):
        return [*map(_types, value)]
    return "number" if type(value) in (int, float) else type(value).__name__


def interface(package):
    """Return the names, signatures and flags, and the settings with and without the settings file."""

    def printed(**extra):
        done = _python(package, HERE / "print_interface.py", **extra)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.replace(str(Path.cwd()), "."))

    defaults = printed()
    shutil.copy(FIRST_RELEASE / "gpu_dash.toml", ".")
    variables = {
        "GPU_DASH_DISABLE": "on",
        "GPU_DASH_MAX_WAITING": "0",
        "GPU_DASH_DEVICE_ID": "1",
        "GPU_DASH_WEBHOOK_URL": "https://example.com/hook",
        "GPU_DASH_FUNCTIONS": '{render = {time_limit = "1m", duration = 20}}',
    }
    return defaults | {"file": printed()["settings"], "variables": printed(**variables)["settings"]}


@contextlib.contextmanager
def _serving(package, **extra):
    for name in ("app.py", "gpu_dash.toml"):
        shutil.copy(FIRST_RELEASE / name, ".")
    log, variables = Path("app.log"), _variables(package, CUDA_VISIBLE_DEVICES="", **extra)
    with log.open("w") as file:
        process = subprocess.Popen([sys.executable, "app.py"], stdout=file, stderr=file, env=variables)

    def address():
        assert process.poll() is None, log.read_text()
        return re.search(r"Running on local URL: +(\S+)", log.read_text())

    try:
        yield eventually(address, timeout=120)[1] + "/"
    finally:
        process.terminate()
        process.wait(30)


def _metrics(text):
    described = {}
    for family in text_string_to_metric_families(text):
        labels = {name for sample in family.samples for name in sample.labels} - {"replica"}
        described[family.name] = {"type": family.type, "labels": " ".join(sorted(labels))}
        if "le" in labels:
            buckets = {sample.labels["le"] for sample in family.samples if "le" in sample.labels}
            described[family.name]["buckets"] = " ".join(sorted(buckets, key=float))
        for name in labels & {"outcome", "state", "verdict"}:
            described[family.name][name] = {sample.labels[name]: "a value" for sample in family.samples}
    return described


def _alert(request):
    steady = {name: request.json[name] for name in ("event", "space")}
    headers = {name: request.headers[name] for name in ("content-type", "user-agent")}
    headline = re.match(r"[^.]*\.", request.json["text"])[0]
    return _types(request.json) | steady | headers | {"text": headline}


def app(package, **extra):
    """Return what a client, a health check and a webhook get from the old app, and two scrapes of it."""
    with loopback() as hook, _serving(package, GPU_DASH_WEBHOOK_URL=hook.url, **extra) as url:

        def call(name, *data):
            seen = Visit(url, name, *data).seen()
            return seen["result"][0] if "result" in seen else {"error": seen["error"]}

        def get(route, **options):
            return httpx.get(f"{url}{_ROUTES}/{route}", timeout=40, **options)

        def health():
            return [(response := get("health")).status_code, response.text]

        eventually(lambda: "archive_sync" in get("metrics", headers=_TOKEN).text)
        scrapes, seen = [get("metrics", headers=_TOKEN)], {"health at first": health()[0]}
        seen["rejected"] = call("draw", "")
        seen["draw"] = [call("draw", prompt) for prompt in ("a boat", "raise", "mark", "a lake")]
        seen["spell"] = Visit(url, "spell", "ab").seen()["items"][0]
        seen |= {"shout": call("shout", "hi"), "isolated": call("isolated", 0), "errors": call("errors")}
        seen["state"] = call("state")
        scrapes.append(get("metrics", headers=_TOKEN))
        seen["metrics"] = _metrics(scrapes[-1].text) | {"content-type": scrapes[-1].headers["content-type"]}
        seen["metrics without the token"] = get("metrics").status_code

        call("shout", "hi")
        for _ in range(5):
            call("draw", "raise")
        eventually(lambda: hook.requests)
        seen["health while failing"] = health()
        for _ in range(20):
            call("draw", "a boat")
        eventually(lambda: len(hook.requests) > 1)
        seen |= {"health at last": health()[0], "webhook": [*map(_alert, hook.requests)]}
    return seen, [scrape.text for scrape in scrapes]


def failed_queries(scrapes):
    """Have Prometheus evaluate the old queries over scrapes a minute apart. Return its complaints, if any."""
    values = {}
    for number, scrape in enumerate(scrapes):
        for series, value in re.findall(r"^(gpu_dash_.*) (\S+)$", scrape, re.MULTILINE):
            values.setdefault(series, ["_"] * len(scrapes))[number] = f"{float(value):f}"
    test = {
        "interval": "1m",
        "input_series": [{"series": series, "values": " ".join(each)} for series, each in values.items()],
        "promql_expr_test": [
            {"expr": query, "eval_time": "1m", "exp_samples": [{"labels": "{}", "value": value}]}
            for query, value in json.loads((FIRST_RELEASE / "queries.json").read_text()).items()
        ],
    }
    Path("queries.yml").write_text(json.dumps({"tests": [test]}))
    done = subprocess.run(["promtool", "test", "rules", "queries.yml"], capture_output=True, text=True)
    return done.stdout + done.stderr if done.returncode else None


def commands(package):
    """Return the commands' exit statuses and output. The machine must have the GPUs `SMALL` and `LARGE`."""

    def command(*arguments, read=str.strip, **extra):
        done = _python(package, "-m", "gpu_dash", *arguments, **extra)
        return [done.returncode, read(done.stdout)]

    def columns(text):
        header, first, *rest = csv.reader(text.splitlines())
        cells = {
            name: f"column {header.index(name)}: {cell}" for name, cell in zip(header, first, strict=True)
        }
        return cells | {"more rows": len(rest)}

    def diagnosis(text):
        found = json.loads(text)
        return _types(found) | {"cards": found["cards"], "findings": _types(found["findings"][-1])}

    shutil.copytree(FORMAT_1, "old")
    Path("queue").mkdir()
    shutil.copy(FIRST_RELEASE / "job.sh", "queue")
    Path("torch.py").write_text("raise ImportError")  # The result must not depend on the installed torch.
    shell = ["--", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES; exit 7"]
    seen = {
        "export csv": command("export", "--home", "old", read=columns),
        "export jsonl": command(
            "export", "--archive", "old", "--format", "jsonl", read=lambda t: json.loads(t.splitlines()[-1])
        ),
        "export of nothing": command("export", "--home", "missing"),
        "a bad flag": command("export", "--format", "xml"),
        "advise": command("advise", "--json", "--home", "old", read=lambda text: [*json.loads(text)]),
        "doctor": command("doctor", "--json", read=diagnosis, GPU_DASH_DEVICE_ID="5"),
        "plan": command("plan", "--json", "--memory-mb", "3GB", read=json.loads),
        "run": command("run", "--memory-mb", "20GB", *shell),
        "run with no room": command("run", "--memory-mb", "80GB", "--wait", "0", *shell),
        "run on the CPU": command("run", "--memory-mb", "80GB", "--cpu-fallback", *shell),
        "run what is missing": command("run", "--memory-mb", "1GB", "--", "./missing"),
        "jobs": command("jobs", "queue", "--once", "--gpus", "0,1")[0],
    }
    seen["job's log"] = re.findall(r"^GPU-.*", Path("queue/done/job.sh.log").read_text(), re.MULTILINE)
    plugin = [
        "-p",
        "gpu_dash.pytest_plugin",
        "--max-vram-gib",
        24,
        shutil.copy(FIRST_RELEASE / "gpu_tests.py", "."),
    ]
    done = _python(package, "-m", "pytest", "-q", *plugin, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    return seen | {
        "pytest": [done.returncode, re.findall(r"\d+ (?:passed|failed|deselected|skipped)", done.stdout)]
    }
