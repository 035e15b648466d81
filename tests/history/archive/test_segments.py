"""Segments that other versions wrote: they are read by their header, and merged without loss."""

import gzip
import json
import shutil
import time
from contextlib import closing

import pytest
from support.history import FORMAT_1, archived, call, counted, ids, write_segment

from gpu_dash import Settings
from gpu_dash.core.clock import DAY_S
from gpu_dash.history.archive import segments
from gpu_dash.history.archive.sync import Archiver
from gpu_dash.history.recovery import LocalStore
from gpu_dash.history.rows import Batch, MemoryPeak

DAY = int(time.time() // DAY_S * DAY_S) - DAY_S
"""The start of yesterday. A past day's segments are merged as soon as there are two."""
LATER = {
    "format": 2,
    "call": ["started_at", "colour", "outcome", "id", "priority", "function", "source"],
    "level": ["device", "at", "width", "reserved_mb", "used_mb", "watts"],
    "deploy": ["id", "packages"],
    "writer": {"version": 9},
}


def later_rows(number):
    return [
        ["call", DAY + number, {"any": ["value"]}, "novel", f"later {number}", "low", "f", "fax"],
        ["level", "cpu", DAY, DAY_S, 0, number, 300 - number],
        ["level", "cpu", DAY, 7, 0, number, 0],
        ["deploy", f"deploy {number}", {"torch": "9"}],
        ["not in the header", number],
    ]


def lines(path):
    return [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]


@pytest.fixture
def bucket(tmp_path):
    (folder := tmp_path / "bucket").mkdir()
    return folder


@pytest.fixture
def local(tmp_path):
    with closing(LocalStore(tmp_path / "home/history.sqlite3")) as local:
        yield local


def test_columns_are_read_by_name_and_missing_ones_get_their_defaults(bucket):
    batch = segments.read(write_segment(bucket, LATER, *later_rows(1))).batch

    expected = call("later 1", "novel", at=DAY + 1, source="fax")
    assert batch == Batch([expected], [MemoryPeak(DAY_S, DAY, "cpu", 1, 0)], [])
    assert batch.calls[0].memory_shared is False


@pytest.mark.parametrize(
    ("columns", "row"),
    [
        (["id", "function", "outcome", "priority"], ["call", "1", "f", "ok", "low"]),
        (LATER["call"], [*later_rows(1)[0], "one too many"]),
        ([*LATER["call"], []], [*later_rows(1)[0], "its column has no name"]),
        (LATER["call"], {"call": 1}),
        (LATER["call"], []),
    ],
    ids=["no time", "too long", "bad header", "not a list", "empty"],
)
def test_a_row_that_no_version_could_have_written_is_damage(bucket, columns, row):
    with pytest.raises(segments.Damaged):
        segments.read(write_segment(bucket, {"format": 2, "call": columns}, row))


def test_merging_keeps_unknown_fields_rows_and_outcomes(bucket, local):
    for number in (1, 2, 2):
        write_segment(bucket, LATER, *later_rows(number), until=DAY + 9)
        segments.write(bucket, Batch([call(number, at=DAY + number)]))
    archiver = Archiver(bucket, Settings(), local, list)

    archiver.sync()

    ours, theirs = sorted(map(lines, bucket.iterdir()), key=len)
    assert theirs[0] == LATER and len(ours) == 3
    assert sorted(map(repr, theirs[1:])) == sorted(map(repr, later_rows(1) + later_rows(2)))
    assert counted(local.store()) == 4 and (archiver.problem, archiver.warnings) == (None, [])


def test_merging_keeps_the_highest_used_and_the_highest_reserved_memory(bucket, local):
    for used_mb, reserved_mb in [(9, 1), (None, 7), (5, 5), (9, 0)]:
        segments.write(bucket, Batch(peaks=[MemoryPeak(DAY_S, DAY, "cpu", used_mb, reserved_mb)]))

    Archiver(bucket, Settings(), local, list).sync()

    (merged,) = bucket.iterdir()
    assert {peak[3:] for peak in segments.read(merged).batch.peaks} == {(9, 1), (None, 7)}


def test_format_1_segments_stay_format_1_and_ours_have_a_name_that_format_1_code_leaves_alone(bucket, local):
    (original,) = FORMAT_1.glob("*.gz")
    for name in (original.name, original.name.replace("-7", "-8")):
        shutil.copy(original, bucket / name)
    old = archived(FORMAT_1)
    local.store().add(Batch([call("ours", "platform_error", at=old[-1].started_at)]))

    Archiver(bucket, Settings(retention_days=36_500), local, list).sync()

    (merged,), (ours,) = bucket.glob("*.v1.jsonl.gz"), bucket.glob("*.v2.jsonl.gz")
    assert lines(merged)[0] == lines(original)[0] and segments.read(merged).batch.calls == old
    assert lines(ours)[0]["format"] == 2 and len(ids(local.store())) == len(old) + 1


def test_segments_that_cannot_be_merged_are_not_read_again_at_each_sync(bucket, local, monkeypatch):
    write_segment(bucket, LATER, *later_rows(1), until=DAY + 9)
    segments.write(bucket, Batch([call(1, at=DAY)]))
    (archiver := Archiver(bucket, Settings(), local, list)).sync()
    monkeypatch.setattr(segments, "read", lambda path: 1 / 0)

    archiver.sync()

    assert archiver.problem is None and len(list(bucket.iterdir())) == 2
