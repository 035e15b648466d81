"""Adds the Stats tab to a Gradio app. It is empty until a small script sees that it has been opened."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..compat import gradio_server
from ..errors import GPUDashError
from ..manager import GPUResourceManager, get_gpu_manager
from . import auth

if TYPE_CHECKING:
    from .api import Dashboard


def stats_tab(
    label: str = "Stats", *, public: bool = False, manager: GPUResourceManager | None = None
) -> Any:
    """Add the dashboard to the open `gr.Blocks` as a tab, and return the `gr.Tab`.

        with gr.Blocks() as demo:
            with gr.Tab("Demo"):
                ...
            stats_tab()

    The app also serves the dashboard as a page of its own, at `/gradio_api/gpu-dash/`.

    Args:
        label: The tab's title.
        public: Show everyone the figures and charts. Error text, visitors, a single call's details, settings,
            export and cancel still need a maintainer.
        manager: The manager to show. The default is the shared one from `get_gpu_manager()`.
    """
    import gradio  # noqa: F401 - the code below looks it up in sys.modules.

    from .api import Dashboard
    from .sources import RunningApp

    blocks = gradio_server.open_blocks()
    if blocks is None:
        raise GPUDashError("stats_tab() must be called inside `with gr.Blocks():`, or `with demo:`.")
    if not isinstance(public, bool):  # The string "false" would open the tab to everyone.
        raise TypeError(f"public must be True or False, not {public!r}.")
    engine = (manager or get_gpu_manager())._engine
    return add_tab(blocks, label, Dashboard(RunningApp(engine), auth.Authorizer(engine.settings, public)))


def add_tab(blocks: Any, label: str, dashboard: Dashboard) -> Any:
    import gradio as gr

    from . import attaching

    tab_id = attaching.new_tab_id(blocks, label, dashboard)
    is_folded = gradio_server.follows_other_content(blocks)
    with gr.Tab(label, elem_id=tab_id) as tab:
        if auth.offers_sign_in():
            gradio_server.enable_sign_in()
    options = gradio_server.hidden_api_options(blocks.load)
    blocks.load(None, js=_loader(tab_id, label, is_folded), queue=False, **options)
    attaching.attach_tab(blocks, dashboard, label, tab_id)
    return tab


def _loader(tab_id: str, label: str, is_folded: bool) -> str:
    """Return static/loader.js as one line for Gradio to run, without the comments and the indentation."""
    lines = (Path(__file__).parent / "static/loader.js").read_text(encoding="utf-8").splitlines()
    code = "".join(line.strip() for line in lines if not line.strip().startswith("//"))
    function = code.removeprefix("export default ").removesuffix(";")
    return f"() => ({function})(...{json.dumps([tab_id, str(label), is_folded])})"
