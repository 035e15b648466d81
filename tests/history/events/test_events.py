"""How runs, fingerprints and alerts are kept, in the store and in the archive."""

import gzip
import time

from support.deploys import FACTS, UPGRADED, add_deploy

from gpu_dash import GPUResourceManager, zerogpu_decorator
from gpu_dash.history import Store, pruning, snapshot
from gpu_dash.history.archive import table_files
from gpu_dash.history.events import table as events
from gpu_dash.history.events.table import Event
from gpu_dash.insights.deploys import timeline

DAY_S = 86_400


def summaries(store):
    return [(deploy.starts, deploy.summary) for deploy in timeline.read(store)]


def test_deploys_outlast_a_wiped_disk_and_replicas_share_one(replica, bucket, tmp_path):
    now = time.time()
    for facts, at in ((FACTS, now - 90), (UPGRADED, now - 50), (UPGRADED, now - 49)):
        store, archiver = replica()
        add_deploy(store, facts, at)
        archiver.sync()

    expected = [(2, "same code; transformers 5.26 to 5.27"), (1, "the first deploy on record")]
    assert summaries(store) == expected
    with snapshot.take(tmp_path / "none.sqlite3", bucket) as copy:
        assert summaries(copy.store) == expected


def test_the_latest_copy_of_an_event_wins_and_the_files_stay_few(replica, bucket, monkeypatch):
    monkeypatch.setattr(table_files, "MAX_FILES", 3)
    store, archiver = replica()
    for until in range(10):
        events.add(store, [Event(events.ALERT, "degraded", 1, time.time() + until, f'{{"n": {until}}}')])
        archiver.sync()
    (bucket / "events/1-0123456789abcdef.events1.gz").write_bytes(gzip.compress(b'{"at": NaN, "until": 1}\n'))

    other, restorer = replica()
    restorer.sync()

    assert [event.fields() for event in events.select(other, events.ALERT)] == [{"n": 9}]
    assert len(list((bucket / "events").iterdir())) <= 4 and restorer.problem is None


def test_old_runs_are_deleted_but_what_changed_last_is_still_known():
    store, now = Store(None), time.time()
    for days, facts in (
        (300, {"python": "3.10"}),
        (200, FACTS),
        (150, UPGRADED),
        (120, UPGRADED),
        (1, UPGRADED),
    ):
        add_deploy(store, facts, now - days * DAY_S)

    for _ in range(2):
        pruning.prune(store, now - 90 * DAY_S, 2**30, now)

    assert summaries(store) == [
        (2, "same code; transformers 5.26 to 5.27"),
        (1, "the first deploy on record"),
    ]
    assert timeline.read(store)[0].started_at == now - 150 * DAY_S
    assert len(events.select(store, events.FINGERPRINT)) == 2


def test_a_run_lasts_until_the_app_exits_and_survives_the_loss_of_the_stores_file():
    manager = GPUResourceManager(False)
    history = manager._engine.history
    zerogpu_decorator(len, manager=manager)("")
    history.store()
    for path in history.local.path.parent.glob("history.sqlite3*"):
        path.unlink()
    closed_at = time.time()

    history.close(60)

    (run,) = events.select(Store(history.local.path), events.RUN)
    assert run.key == manager.recent_calls()[0].deploy and run.at < closed_at <= run.until
