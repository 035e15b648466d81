"""Which calls keep their profiles, in the store and in the archive."""

import gzip
import os
import random
import shutil
import time
from contextlib import closing

import pytest
from support.history import call, ids
from support.profiles import profile_row, profiled_ids

from gpu_dash.core.clock import DAY_S
from gpu_dash.core.profile import Frame, Holder, Phase, Profile, Stack, Vram
from gpu_dash.history import Store, pruning
from gpu_dash.history.archive import table_files
from gpu_dash.history.details import table
from gpu_dash.history.rows import Batch

LINE = Frame("/app/app.py", 3, "f", "é = model(x)")
PROFILE = Profile(
    [LINE],
    [Stack((0,), "VAE", 1.5)],
    9,
    1.5,
    LINE,
    {"VAE": Phase(1.5, [(0, 1.5)], True)},
    [(0.5, 20)],
    Vram(1, True, 20, [Holder(LINE, 20, 4, 2)], 100, 0),
)


def add(store, calls, output=None):
    store.add(Batch(calls))
    table.add(store, [profile_row(each, PROFILE, output and output()) for each in calls])


def test_the_latest_keep_their_profiles_and_older_ones_if_they_failed_or_were_the_slowest():
    now = time.time()
    older = [call(f"old{n}", at=now - 900 + n, run_s=100 - n) for n in range(50)]
    older += [
        call("failed", "error", at=now - 999, run_s=0.1),
        call("stopped", "cancelled", at=now - 999, run_s=0.1),
    ]
    older += [call("rare", at=now - 999, function="other", run_s=0.1)]
    latest = [call(n, at=now - 100 + n / 100, run_s=1) for n in range(1000)]
    with closing(Store(None)) as store:
        add(store, older + latest)
        pruning.prune(store, 0, 2**30, now)
        kept = {"failed", "rare", *(f"old{n}" for n in range(20)), *(each.id for each in latest)}
        assert profiled_ids(store) == kept and len(ids(store)) == 1053

        pruning.prune(store, now - 200, 2**30, now)
        assert profiled_ids(store) == {each.id for each in latest}


def test_profiles_give_way_to_calls_under_the_size_cap():
    now, chance = time.time(), random.Random(0)
    with closing(Store(None)) as store:
        add(
            store,
            [call(n, at=now - 500 + n, run_s=1) for n in range(400)],
            lambda: chance.randbytes(4000).hex(),
        )
        pruning.prune(store, 0, 2 * 2**20, now)
        assert store.size_bytes() <= 2 * 2**20 and len(ids(store)) == 400
        assert "399" in profiled_ids(store) and 40 < len(profiled_ids(store)) < 70


def test_a_profile_is_read_back_whole_and_a_damaged_or_later_one_breaks_nothing():
    data = PROFILE.to_json()
    assert Profile.from_json(data) == PROFILE
    assert Profile.from_json(data.replace(b'{"frames"', b'{"later":1,"frames"')) == PROFILE
    assert Profile.from_json(data.replace(b"[[[0],", b"[[[7],")) is None
    assert [Profile.from_json(text) for text in (data[:-9], b"[]", b"null", b"\xff")] == [None] * 4
    assert profile_row(call(1))._replace(profile=b"not zlib").read_profile() is None


def test_a_store_that_moves_takes_its_profiles():
    with closing(Store(None)) as target:
        add(source := Store(None), [call(1, run_s=1)])
        source.move_into(target)
        assert [row.read_profile() for row in table.unarchived(target, 5)] == [PROFILE]


def test_a_wiped_disk_and_a_replica_get_the_profiles_and_an_emptied_archive_is_filled_again(bucket, replica):
    (first, first_sync), (second, second_sync) = replica(), replica()
    add(first, [call("a", run_s=1)], lambda: "printed")
    add(second, [call("b", run_s=1)])
    for each in (first_sync, second_sync, first_sync):
        each.sync()
    assert table.by_id(first, "ab") == table.by_id(second, "ab") and len(table.by_id(first, "ab")) == 2

    shutil.rmtree(bucket / "profiles")
    first_sync.sync()
    wiped, wiped_sync = replica()
    wiped_sync.sync()
    assert {(row.id, row.output, row.read_profile() == PROFILE) for row in table.by_id(wiped, "ab")} == {
        ("a", "printed", True),
        ("b", None, True),
    }


def test_the_archives_files_stay_few_and_lose_nothing_but_expired_calls(bucket, replica, monkeypatch):
    monkeypatch.setattr(table_files, "MAX_FILES", 4)
    store, archiver = replica()
    add(store, [call("expired", "error", at=time.time() - 100 * DAY_S, run_s=1)])
    for number in range(12):
        add(store, [call(number, run_s=1)])
        archiver.send_now()
        pruning.prune(store, time.time() - 90 * DAY_S, 2**30, time.time())
        archiver.sync()
        assert len(os.listdir(bucket / "profiles")) <= 4 and archiver.problem is None
        assert not any(b"expired" in gzip.decompress(path.read_bytes()) for path in bucket.glob("profiles/*"))

    wiped, wiped_sync = replica()
    wiped_sync.sync()
    assert profiled_ids(wiped) == {str(number) for number in range(12)}


@pytest.mark.parametrize(
    "content", [b"", b"half", gzip.compress(b"[1]\n"), gzip.compress(b'{"id": 5}\n')], ids=range(4)
)
def test_a_damaged_file_is_skipped_and_left_where_it_is(bucket, replica, content):
    store, archiver = replica()
    add(store, [call("a", run_s=1)])
    archiver.sync()
    (damaged := bucket / f"profiles/5-{'0' * 16}.profiles1.gz").write_bytes(content)

    wiped, wiped_sync = replica()
    wiped_sync.sync()
    assert profiled_ids(wiped) == {"a"} and wiped_sync.problem is None and damaged.exists()
