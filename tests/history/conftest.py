import pytest

from gpu_dash import Settings
from gpu_dash.history.archive.sync import Archiver
from gpu_dash.history.recovery import LocalStore


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    (folder := tmp_path / "bucket").mkdir()
    monkeypatch.setenv("GPU_DASH_ARCHIVE_DIR", str(folder))
    return folder


@pytest.fixture
def replica(bucket, tmp_path):
    """Gives a store and its archiver, which syncs only when it is told to."""
    opened = []

    def replica(**settings):
        opened.append(local := LocalStore(tmp_path / f"home{len(opened)}/history.sqlite3"))
        return local.store(), Archiver(bucket, Settings(**settings), local, list)

    yield replica
    for local in opened:
        local.close()
