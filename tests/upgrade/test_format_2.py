"""Every later version opens `tests/fixtures/format-2` whole, from its store alone or its archive alone.

The fixture was written once, and must never be written again. Its `app.py` ran under the emulator in two
deploys, with `store_error_text`, `store_inputs = "failed"` and a webhook. The store's write-ahead log was
then merged into it, and the emulator's files got the usual names. `calls.jsonl` has the rows of `calls`.
The emulator measures no VRAM, so `loaded_mb` and `total_mb` are null throughout.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.history import EVERYTHING, counted
from support.processes import ROOT, environment
from support.waiting import eventually

from gpu_dash import GPUResourceManager, Settings, zerogpu_decorator
from gpu_dash.core.clock import DAY_S
from gpu_dash.history import snapshot
from gpu_dash.history.details import arguments, input_files
from gpu_dash.history.details import table as profiles
from gpu_dash.history.events import table as events
from gpu_dash.insights import summaries

FORMAT_2 = ROOT / "tests/fixtures/format-2"
CALLS = [json.loads(line) for line in (FORMAT_2 / "calls.jsonl").read_text().splitlines()]
FIRST_DEPLOY, SECOND_DEPLOY = "940bc6164413", "8bb330cb4413"
TOO_SLOW, NO_TITLE = "32d062e315ab9ab6", "32d062dd15ab9ab6"


@pytest.fixture(params=["home", "archive"], autouse=True)
def folder(request, tmp_path):
    """A copy of the fixture's home folder, or of its archive. The other one does not exist."""
    return Path(shutil.copytree(FORMAT_2 / request.param, tmp_path / request.param))


def command(*words):
    line = [sys.executable, "-m", "gpu_dash", *words, "--json", "--home", "home", "--archive", "archive"]
    Path("archive").mkdir(exist_ok=True)
    done = subprocess.run(line, capture_output=True, text=True, env=environment(), timeout=90)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def assert_has_the_fixture(store):
    ids = {call["id"] for call in CALLS}
    stored = [call for call in store.calls_after(0, "", 999) if call.id in ids]
    assert [{name: getattr(call, name) for name in CALLS[0]} for call in stored] == CALLS
    assert len(profiles.by_id(store, ids)) == 43
    assert {run.key for run in events.select(store, events.RUN)} >= {FIRST_DEPLOY, SECOND_DEPLOY}
    (fingerprint,) = events.select(store, events.FINGERPRINT, FIRST_DEPLOY)
    assert fingerprint.fields()["setting store_inputs"] == "failed"
    assert [alert.key for alert in events.select(store, events.ALERT)] == ["failing", "recovered"]
    assert [each.fields()["status"] for each in events.select(store, events.DELIVERY)] == [204]


def test_every_row_is_read_and_counted(tmp_path, folder):
    archive = folder if folder.name == "archive" else None
    with snapshot.take(tmp_path / "home/history.sqlite3", archive) as (store, problems):
        assert not problems
        assert_has_the_fixture(store)
        assert counted(store) == sum(1 + (call["repeats"] or 0) for call in CALLS) == 65
        sums = summaries.summarise(store, EVERYTHING).whole.sums
        assert sums["run_s"] == pytest.approx(sum(call["run_s"] or 0 for call in CALLS))
        assert len(summaries.starts(store, EVERYTHING, 1)) == 2
        assert any(peak.used_mb for peak in summaries.memory_peaks(store, EVERYTHING, DAY_S))


def test_an_app_starts_on_it_and_loses_nothing():
    settings = Settings(home="home", archive_dir="archive", retention_days=100 * 365)
    manager = GPUResourceManager(enable_gpu=False, settings=settings)
    assert zerogpu_decorator(len, manager=manager)("a") == 1
    history = manager._engine.history
    eventually(history.archiver.restored.is_set)
    history.close(wait_s=60)

    for store, archive in ((settings.home, None), (Path("wiped"), settings.archive_dir)):
        with snapshot.take(store / "history.sqlite3", archive) as stored:
            assert not stored.problems and counted(stored.store) == 66
            assert_has_the_fixture(stored.store)


def test_show_has_a_calls_profile_inputs_and_output():
    shown = command("show", TOO_SLOW[:8])

    assert (shown["call"]["outcome"], shown["began_in"]) == ("time_limit", SECOND_DEPLOY)
    assert [(phase["name"], round(phase["seconds"])) for phase in shown["phases"]] == [("denoise", 2)]
    (line,) = shown["time_by_line"]
    assert (line["file"], line["line"], line["source"]) == ("/home/user/app/app.py", 24, "time.sleep(0.01)")
    assert shown["memory_curve"][-1] == {"seconds": 2.001, "mb": 0.1}
    assert shown["inputs"] == {"len(prompt)": 9, "prompt": "a harbour", "steps": 400}
    assert shown["output"] == "Generating a harbour\n"


def test_deploys_has_both_and_what_the_second_broke():
    second, first = command("deploys")["deploys"]

    assert (first["id"], second["id"]) == (FIRST_DEPLOY, SECOND_DEPLOY)
    assert [(change["kind"], change["files"]) for change in second["changes"]] == [("code", ["app.py"])]
    (caption,) = (each for each in second["functions"] if each["function"] == "caption")
    assert (caption["calls_before"], caption["calls_after"]) == (3, 10)
    assert [(each["error_type"], each["calls"]) for each in caption["new_failures"]] == [("ValueError", 5)]


def test_kept_arguments_come_back_as_they_were_passed(folder, tmp_path):
    failed = [call["id"] for call in CALLS if call["outcome"] in ("error", "platform_error", "time_limit")]
    kept = {id: input_files.InputFile(input_files.find([folder / "inputs"], id)) for id in failed}
    assert len(kept) == 8 and all(each.describe() for each in kept.values())

    image, options = (
        arguments.decode(each["value"], kept[NO_TITLE].attachment, tmp_path, pytest.fail)
        for each in kept[NO_TITLE].listing["arguments"]
    )
    assert (image.dtype, image.tolist()) == ("uint8", [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]])
    assert options == {"lang": "en"}
