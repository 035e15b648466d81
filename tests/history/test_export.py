"""`gpu-dash export`, and the snapshot that it and the other read-only commands use."""

import csv
import dataclasses
import io
import json
import shutil
import subprocess
import sys
from contextlib import closing

import pytest
from support.history import FORMAT_1, call, copy_format_1_store, counted
from support.processes import environment

from gpu_dash import CallRecord, Settings
from gpu_dash.history import Store, export, pruning, snapshot
from gpu_dash.history.archive import segments
from gpu_dash.history.archive.folder import Archive
from gpu_dash.history.rows import Batch
from gpu_dash.insights import advice
from gpu_dash.scheduling import capacity

FIELDS = [field.name for field in dataclasses.fields(CallRecord)]


def run(*arguments):
    command = [sys.executable, "-m", "gpu_dash", "export", *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, env=environment(LC_ALL="C", PYTHONUTF8="0"), timeout=60
    )
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def history(tmp_path):
    """One call in the store, one in the archive, and one in both."""
    calls = [
        call(1, at=100.25, function='naïve, "x"\ny', run_s=0.5, cold=True),
        call(2, at=200),
        call(3, at=300),
    ]
    with closing(Store(tmp_path / "home/history.sqlite3")) as store:
        store.add(Batch(calls[1:]))
    (tmp_path / "bucket").mkdir()
    segments.write(tmp_path / "bucket", Batch(calls[:2]))
    return calls


def test_it_gives_each_call_of_the_store_and_the_archive_once_and_changes_neither(history, tmp_path):
    before = contents(tmp_path)

    (status, lines, said), (_, table, _) = (
        run("--format", kind, "--archive", "bucket") for kind in ("jsonl", "csv")
    )

    assert (status, said) == (0, "") and contents(tmp_path) == before
    assert [CallRecord(**json.loads(line)) for line in lines.splitlines()] == [
        CallRecord(**dict(zip(FIELDS, call, strict=False))) for call in history
    ]
    first, *rest = csv.DictReader(io.StringIO(table, newline=""))
    assert list(first) == FIELDS and len(rest) == 2
    assert [first[name] for name in ("function", "cold", "run_s", "size")] == [
        history[0].function,
        "true",
        "0.5",
        "",
    ]


@pytest.mark.parametrize("spoilt", ["home/history.sqlite3", "bucket/*.gz"])
def test_damage_is_named_and_the_rest_is_exported(history, tmp_path, spoilt):
    (path,) = tmp_path.glob(spoilt)
    path.write_bytes(b"junk" * 300)

    status, lines, said = run("--format=jsonl", "--archive=bucket")

    assert status == 1 and len(lines.splitlines()) == 2 and path.name in said and path.exists()


def test_calls_that_only_the_archive_still_has_are_exported(history, tmp_path):
    with closing(Store(tmp_path / "home/history.sqlite3")) as store:
        pruning.prune(store, before=250, max_bytes=2**30, now=300)

    assert len(run("--format=jsonl", "--archive=bucket")[1].splitlines()) == 3


def test_calls_that_a_running_app_has_only_in_its_journal_are_exported(history, tmp_path):
    with closing(Store(tmp_path / "home/history.sqlite3")) as store:
        store.add(Batch([call("latest")]))

        assert json.loads(run("--format=jsonl")[1].splitlines()[-1])["id"] == "latest"


def test_with_no_history_it_says_where_it_looked(tmp_path):
    status, output, said = run()

    assert (status, output) == (1, "") and f"no history in {tmp_path / 'home'}" in said
    assert not (tmp_path / "home").exists()


@pytest.mark.parametrize(
    "text", ["=1+1", "+1", "-1", "@A1", "\t=1", " =1", "\r=1", "a;=1", 'a;"=1', "a\n=1", "\uff1d1"]
)
def test_no_cell_is_a_formula_however_a_spreadsheet_splits_it(text):
    row = export.rows([call(1, function=text, error=text, wait_s=-0.5)], "csv")

    for delimiter in ",;\t":
        cells = [
            cell for line in csv.reader(io.StringIO(row, newline=""), delimiter=delimiter) for cell in line
        ]
        assert [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@\uff1d"))] in ([], ["-0.5"])
    assert next(csv.reader(io.StringIO(row, newline="")))[1].replace("'", "") == text


def test_pages_neither_skip_nor_repeat_calls_of_the_same_instant(monkeypatch):
    monkeypatch.setattr(export, "PAGE", 3)
    with closing(Store(None)) as store:
        store.add(Batch([call(number, at=5) for number in range(8)]))
        lines = "".join(export.all_calls(store, "jsonl")).splitlines()

    assert [json.loads(line)["id"] for line in lines] == list("01234567")


def test_a_format_1_store_and_archive_are_read_whole_and_not_upgraded(tmp_path):
    expected = copy_format_1_store(tmp_path / "home/history.sqlite3")
    shutil.copytree(FORMAT_1, tmp_path / "bucket")
    before = contents(tmp_path)

    status, lines, said = run("--format=jsonl", "--archive=bucket")
    with snapshot.take(tmp_path / "home/history.sqlite3", tmp_path / "bucket") as taken:
        calls = counted(taken.store)

    exported = [json.loads(line) for line in lines.splitlines()]
    assert (status, said) == (0, "") and contents(tmp_path) == before
    assert exported == [{name: call.get(name) for name in FIELDS} for call in expected]
    assert calls == len(expected)


def test_an_unknown_outcome_is_archived_and_exported_and_breaks_no_command(tmp_path):
    known = {"setup": "a", "device": "cuda:0", "run_s": 1, "peak_memory_mb": 500, "requested_s": 90}
    known |= {"duration_kind": "default", "duration_scale": 1.5, "size": "large"}
    calls = [call(n, "novel" if n % 2 else "ok", source="fax")._replace(**known) for n in range(80)]
    (tmp_path / "bucket").mkdir()
    with closing(Store(None)) as store:
        store.add(Batch(calls))
        Archive(tmp_path / "bucket").send(store)

    status, lines, _ = run("--format=jsonl", "--archive=bucket")
    with snapshot.take(tmp_path / "home/history.sqlite3", tmp_path / "bucket") as taken:
        report = advice.report(taken.store, advice.App(Settings(), is_durable=True))
        (need,) = capacity.measured_needs(taken.store)

    assert status == 0 and lines.count('"outcome": "novel"') == 40
    assert [item.kind for item in report.advice] == ["duration"] and need.calls == 40
