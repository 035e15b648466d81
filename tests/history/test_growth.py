"""A copy of the package gets new fields and a new outcome, by the steps that the docs give."""

import json
import shutil
import sys
from contextlib import closing
from pathlib import Path

from support.history import FORMAT_1, archived, copy_format_1_store, ids
from support.processes import ROOT, python, run

from gpu_dash import Settings
from gpu_dash.history.archive.sync import Archiver
from gpu_dash.history.recovery import LocalStore

COLUMNS = ["ALTER TABLE calls ADD COLUMN upload_s REAL", "ALTER TABLE calls ADD COLUMN retried INTEGER"]
EDITS = [
    ("core/records.py", "    wait_s: float", "    upload_s: float | None = None\n"),
    ("core/records.py", "    time_limit_s: float", "    retried: bool | None = None\n"),
    ("core/records.py", '    "busy",\n', '    "brand_new",\n'),
    ("core/recording.py", "        id=call.id,\n", "        upload_s=1.5,\n"),
    ("core/recording.py", "    return details\n", "    details.retried = True\n"),
    ("history/migrations.py", "]\n\nFORMAT =", f"    Migration(2, 'add two fields', {COLUMNS}),\n"),
]
"""Each is a file, a place in it, and the line to insert before that place."""


def test_a_field_and_an_outcome_need_only_the_record_its_producer_and_a_migration(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "gpu_dash", "gpu_dash")  # A script in this folder imports the copy.
    for name, place, line in EDITS:
        source = Path("gpu_dash", name).read_text()
        assert source.count(place) == 1
        Path("gpu_dash", name).write_text(source.replace(place, line + place))
    old_ids = {call["id"] for call in copy_format_1_store(tmp_path / "home/history.sqlite3")}
    shutil.copytree(FORMAT_1, bucket := tmp_path / "bucket", ignore=shutil.ignore_patterns("*.sqlite3"))
    monkeypatch.setenv("GPU_DASH_ARCHIVE_DIR", str(bucket))
    monkeypatch.setenv("GPU_DASH_RETENTION_DAYS", "36500")
    check = f"""
        from support.history import EVERYTHING, call
        from support.waiting import eventually
        from gpu_dash import get_gpu_manager, zerogpu_decorator
        from gpu_dash.history.rows import Batch
        from gpu_dash.insights import summaries

        engine = get_gpu_manager()._engine
        engine.start()
        store = engine.history.store
        if FIRST_RUN:
            zerogpu_decorator(len, name="new")("")
            store().add(Batch([call("odd", "brand_new")]))
        assert engine.history.archiver.restored.wait(20) and eventually(store().rollups.is_complete)
        whole = summaries.summarise(store(), EVERYTHING).whole
        assert (whole.call_count(), whole.count_with("brand_new")) == ({len(old_ids) + 2}, 1)
        (new,) = store().latest_calls(9, "new")
        assert new.upload_s == 1.5 and new.retried is True and new.time_limit_s == 120
        assert engine.history.local.on_disk and not engine.history.local.set_aside
    """

    python(check.replace("FIRST_RUN", "True"))
    python(check.replace("FIRST_RUN", "False"), GPU_DASH_HOME=str(tmp_path / "wiped"))
    status, output = run([sys.executable, "-m", "gpu_dash", "export", "--format=jsonl"])

    exported = [json.loads(line) for line in output.splitlines()]
    assert status == 0 and "retried" not in exported[0]
    assert [call["upload_s"] for call in exported if call["function"] == "new"] == [1.5]
    assert [call["upload_s"] for call in exported if call["id"] in old_ids] == [None] * len(old_ids)
    assert [call["outcome"] for call in exported if call["id"] == "odd"] == ["brand_new"]
    # This version, which knows neither the fields nor the outcome, still reads what the copy wrote.
    with closing(LocalStore(tmp_path / "home/history.sqlite3")) as local:
        (archiver := Archiver(bucket, Settings(), local, list)).sync()
        assert (
            {call.id for call in archived(bucket)} == set(ids(local.store())) == {c["id"] for c in exported}
        )
        assert local.on_disk and (local.set_aside, archiver.warnings, archiver.problem) == ([], [], None)
