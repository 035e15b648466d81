import pytest


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    (folder := tmp_path / "bucket").mkdir()
    monkeypatch.setenv("GPU_DASH_ARCHIVE_DIR", str(folder))
    return folder
