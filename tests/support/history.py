"""Making stored calls, and reading a store back."""

import gzip
import json
import math
import os
import shutil
import time

from gpu_dash import CallRecord
from gpu_dash.history import StoredCall
from gpu_dash.history.archive import segments
from gpu_dash.history.selection import Selection
from gpu_dash.insights import summaries

from .processes import ROOT

FORMAT_1 = ROOT / "tests/fixtures/format-1"
EVERYTHING = Selection(0, math.inf)
ON_ZEROGPU = {
    "setup": "a",
    "duration_kind": "fixed",
    "duration_scale": 1.5,
    "requested_s": 15,
    "size": "large",
}
"""The fields that a call needs for the advice to take it as one on ZeroGPU."""


def record(id, outcome="ok", at=None, function="f", **fields):
    at = time.time() - 10 if at is None else at
    return CallRecord(id=str(id), function=function, outcome=outcome, priority="low", started_at=at, **fields)


def call(*args, **fields):
    return StoredCall.from_record(record(*args, **fields))


def ids(store):
    return [call.id for call in store.calls_after(0, "", 10**6)]


def counted(store):
    """Return the number of calls according to the roll-ups, which is what the charts show."""
    return summaries.summarise(store, EVERYTHING).whole.call_count()


def calls_in(store):
    """Return the number of calls according to the stored records, some of which stand for several."""
    return store.query("SELECT coalesce(sum(1 + coalesce(repeats, 0)), 0) FROM calls")[0][0]


def archived(folder):
    return [call for each in segments.list_folder(folder) for call in segments.read(each.path).batch.calls]


def write_segment(folder, header, *rows, until=None):
    """Write a segment line by line, as another version might. It is old enough to be judged damaged."""
    path = folder / f"{int(until or time.time())}-{os.urandom(8).hex()}.v{header['format']}.jsonl.gz"
    path.write_bytes(gzip.compress("".join(f"{json.dumps(row)}\n" for row in (header, *rows)).encode()))
    os.utime(path, (0, 0))
    return path


def copy_format_1_store(path):
    """Copy the fixture's store to `path`, and return its calls as dicts, oldest first."""
    path.parent.mkdir(exist_ok=True)
    shutil.copy(FORMAT_1 / "history.sqlite3", path)
    return [json.loads(line) for line in (FORMAT_1 / "calls.jsonl").read_text().splitlines()]
