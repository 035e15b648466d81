"""Serves the dashboard from stored history, with no running app, for `gpu-dash serve`."""

from __future__ import annotations

from ..config.settings import Settings
from ..errors import GPUDashError
from ..history.snapshot import Snapshot
from . import tab
from .api import Dashboard
from .auth import Authorizer
from .sources import StoredHistory


def serve(snapshot: Snapshot, settings: Settings, host: str, port: int | None, is_emulated: bool) -> None:
    import gradio as gr

    with gr.Blocks(title="gpu_dash", analytics_enabled=False) as page:
        source = StoredHistory(snapshot, settings, is_emulated)
        tab.add_tab(page, "Stats", Dashboard(source, Authorizer(settings)))
    try:
        url = page.launch(
            server_name=host, server_port=port, prevent_thread_lock=True, quiet=True, ssr_mode=False
        )[1]
    except OSError as error:
        raise GPUDashError(f"Cannot listen on {host}. Give another --port or --host. {error}") from None
    print(f"* Serving stored history at {url}", flush=True)
    page.block_thread()
