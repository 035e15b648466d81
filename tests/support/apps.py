"""Setting up and serving an app in the test's own process."""

import contextlib
import os
from unittest import mock

from gpu_dash import manager
from gpu_dash.core import environment

from .processes import free_port
from .waiting import eventually

RUNNERS = ["zerogpu"] if environment.is_emulated() else ["thread", "process"]
"""The runners that this process has."""


def use_own_settings(monkeypatch, folder):
    """Hide the demo's settings file, the developer's variables and other tests' history."""
    for name in list(os.environ):
        if name.startswith("GPU_DASH_") or name in ("SPACE_ID", "SYSTEM"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("GPU_DASH_HOME", str(folder / "home"))
    monkeypatch.setattr(manager, "_shared", None)
    monkeypatch.chdir(folder)


@contextlib.contextmanager
def launching():
    """Give a function that serves a Blocks on loopback until the block ends, and returns its URL."""
    from gradio import networking

    def url_ok(url, once=networking.url_ok):
        """Gradio gives up on its own server after one wait of 3 s, which a busy machine can exceed."""
        return eventually(lambda: once(url), timeout=60)

    with contextlib.ExitStack() as stack:

        def launch(blocks, **options):
            stack.callback(blocks.close, verbose=False)
            address = {"server_name": "127.0.0.1", "server_port": free_port()}  # Suites may run side by side.
            with mock.patch.object(networking, "url_ok", url_ok):
                return blocks.launch(prevent_thread_lock=True, quiet=True, **address, **options)[1]

        yield launch
