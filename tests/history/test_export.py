"""`gpu-dash export`, and the stored formats that every later version must open."""

import csv
import dataclasses
import io
import json
import shutil
import subprocess
import sys
from contextlib import closing

import pytest
from support.history import call
from support.processes import ROOT, environment

from gpu_dash import CallRecord
from gpu_dash.history import Store, export
from gpu_dash.history.archive import segments
from gpu_dash.history.archive.folder import Archive
from gpu_dash.history.rows import DAY_S, Batch
from gpu_dash.insights import summaries

FIELDS = [field.name for field in dataclasses.fields(CallRecord)]
FORMAT_1 = ROOT / "tests/fixtures/format-1"


def run(*arguments):
    command = [sys.executable, "-m", "gpu_dash", "export", *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, env=environment(LC_ALL="C", PYTHONUTF8="0"), timeout=60
    )
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.suffix in (".gz", ".sqlite3")}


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
        store.prune(before=250, most_bytes=2**30, now=300)

    assert len(run("--format=jsonl", "--archive=bucket")[1].splitlines()) == 3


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
        lines = "".join(export.everything(store, "jsonl")).splitlines()

    assert [json.loads(line)["id"] for line in lines] == list("01234567")


@pytest.mark.parametrize("source", ["store", "segment"])
def test_format_1_opens_whole(tmp_path, source):
    """The fixtures were written once, and must never be written again."""
    shutil.copytree(FORMAT_1, tmp_path / "old")
    expected = [json.loads(line) for line in (FORMAT_1 / "calls.jsonl").read_text().splitlines()]
    with closing(Store(tmp_path / "old/history.sqlite3" if source == "store" else None)) as store:
        if source == "segment":
            list(Archive(tmp_path / "old").restore(store, since=0))
        window = summaries.Window(int(expected[0]["started_at"] // DAY_S * DAY_S), DAY_S, 5)
        whole, ran = summaries.summarise(store, window).whole, [c for c in expected if c["run_s"] is not None]

        assert [
            {name: getattr(c, name) for name in expected[0]} for c in store.calls_after(0, "", 99)
        ] == expected
        assert whole.count() == len(expected) and whole.sums["run_s"] == pytest.approx(
            sum(c["run_s"] for c in ran)
        )
        assert whole.percentiles[-1] == pytest.approx(max(c["run_s"] for c in ran), rel=0.02)
        assert whole.highs["peak_memory_mb"] == max(c["peak_memory_mb"] for c in ran)
        assert "app.py:41 in generate" in {group.place for group in summaries.failures(store, window)}
        assert [level.used_mb for level in summaries.levels(store, window)] == [900, 1200]
        assert len(summaries.starts(store, window)) == 1
