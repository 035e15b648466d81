"""`History.is_restoring` says whether the store may still lack the archive's older calls."""

import threading
import time
from contextlib import closing

from support.history import call, ids
from support.waiting import eventually

from gpu_dash import Settings
from gpu_dash.history import History
from gpu_dash.history.archive import segments
from gpu_dash.history.rows import Batch


def test_it_is_false_with_no_archive():
    assert not History(Settings(), list).is_restoring


def test_it_is_true_until_the_oldest_segment_is_in_the_store(bucket, monkeypatch):
    for age in (3000, 2000):
        segments.write(bucket, Batch([call(f"{age}-{n}", at=time.time() - age) for n in range(500)]))
    read, may_read = segments.read, threading.Semaphore(1)

    def slow_read(path):
        assert may_read.acquire(timeout=60)
        return read(path)

    monkeypatch.setattr(segments, "read", slow_read)
    with closing(History(Settings(), list)) as history:
        assert history.is_restoring
        history.start()
        eventually(lambda: len(ids(history.store())) == 500)
        assert history.is_restoring
        may_read.release(100)
        eventually(lambda: not history.is_restoring)
        assert [name[:4] for name in ids(history.store())] == ["3000"] * 500 + ["2000"] * 500
