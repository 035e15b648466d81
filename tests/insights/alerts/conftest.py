import itertools
from contextlib import suppress

import gradio as gr
import pytest
from support.servers import loopback
from support.waiting import eventually

from gpu_dash import GPUResourceManager, Settings, zerogpu_decorator
from gpu_dash.insights.alerts import watcher, webhook


class App:
    """One process of an app whose webhook is a loopback server."""

    def __init__(self, receiver, checks, **settings):
        self._receiver, self._checks = receiver, checks
        url = f"{receiver.url}/hooks/secret-path"
        self.manager = GPUResourceManager(False, settings=Settings(webhook_url=url, **settings))
        self.engine = self.manager._engine

    def calls(self, texts, name="parse", **options):
        """Make a call for each letter. It succeeds for a digit, and fails with the letter in its message."""
        for text in texts:
            with suppress(ValueError, gr.Error):
                zerogpu_decorator(lambda text: int(text), name=name, manager=self.manager, **options)(text)
        return self

    def sent(self):
        """Wait until both threads have checked, and return the events that came since the last time."""
        self.engine.start()
        self._checks.clear()
        # A thread's second check begins after its first has sent its alerts.
        eventually(
            lambda: all(self._checks.count((self.engine.history, name)) > 1 for name in ("health", "history"))
        )
        self._receiver.last = [request.json for request in self._receiver.requests]
        self._receiver.requests.clear()
        return [message["event"] for message in self._receiver.last]

    def stop(self):
        self.engine.history.close(60)


@pytest.fixture
def receiver():
    with loopback() as server:
        yield server


@pytest.fixture
def start(receiver, monkeypatch, tmp_path):
    """Give a function that starts an app on a wiped disk, with the archive of the earlier ones."""
    monkeypatch.setattr(watcher, "CHECK_EVERY_S", 0.005)
    monkeypatch.setattr(webhook, "RETRY_AFTER_S", (0, 0))
    checks, run, homes = [], watcher.Watcher._run, itertools.count()

    def counted(self, check):
        if self._history.archiver.restored.is_set():
            checks.append((self._history, "health" if "_watch_health" in check.__qualname__ else "history"))
        return run(self, check)

    monkeypatch.setattr(watcher.Watcher, "_run", counted)
    return lambda **settings: App(
        receiver, checks, home=tmp_path / f"home{next(homes)}", archive_dir=tmp_path / "bucket", **settings
    )
