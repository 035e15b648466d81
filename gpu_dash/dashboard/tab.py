"""The Stats tab's place in a Gradio app: an empty frame, a script that fills it, and one handler."""

from __future__ import annotations

import asyncio
import importlib.util
import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

from .. import _gradio, _spaces
from ..errors import GPUDashError
from ..manager import GPUResourceManager, get_gpu_manager
from .access import Access
from .view import RANGES, View

_STATIC = Path(__file__).parent / "static"
_numbers = itertools.count(1)


def stats_tab(
    label: str = "Stats", *, public: bool = False, manager: GPUResourceManager | None = None
) -> Any:
    """Add a tab of live and past calls to the open `gr.Blocks`, and return the `gr.Tab`.

        with gr.Blocks() as demo:
            with gr.Tab("Demo"):
                ...
            stats_tab()

    Args:
        label: The tab's title.
        public: Show everyone the figures and charts. Error text still needs the token.
        manager: The manager to show, in place of the shared one.
    """
    import gradio as gr

    blocks = _gradio.open_blocks()
    if blocks is None:
        raise GPUDashError("stats_tab() must be called inside `with gr.Blocks():`, or `with demo:`.")
    if not isinstance(public, bool):  # The string "false" would open the tab to everyone.
        raise TypeError(f"public must be True or False, not {public!r}.")
    engine = (manager or get_gpu_manager())._engine
    access = Access(engine.settings, public)
    name = f"gpu_dash_{next(_numbers)}"

    with gr.Tab(label, elem_id=f"{name}_tab") as tab:
        gr.HTML(f'<div class="gpu-dash" id="{name}"></div>', padding=False)
        # Never shown. The script posts to this event itself, and only while the tab is in view.
        wire = gr.Textbox(visible=False)
    wire.submit(
        _handler(View(engine, access), gr.Request),
        wire,
        wire,
        api_name=name,
        queue=False,
        preprocess=False,
        postprocess=False,
        **_gradio.unlisted(wire.submit),
    )
    script = _script(name, label, _serve_plotly(gr.set_static_paths))
    blocks.load(None, js=script, queue=False, **_gradio.unlisted(blocks.load))

    def launched(url: str | None) -> None:
        engine.history.start()
        if access.made_token is not None:
            link = f"{url or '<the address of the app>'}#gpu-dash-token={quote(access.made_token)}"
            print(f"* {label}, as a maintainer: {link}", flush=True)

    _gradio.on_launch(blocks, launched)
    return tab


def _handler(view: View, request_type: type) -> Callable[..., Any]:
    async def gpu_dash_stats(query: Any, request: Any) -> Any:
        # Not on Gradio's own threads: calls can fill those, and that is when the tab is needed most.
        return await asyncio.to_thread(view.answer, query, request)

    gpu_dash_stats.__annotations__ = {"request": request_type}
    _spaces.exempt_from_auto_wrap(gpu_dash_stats)
    return gpu_dash_stats


def _serve_plotly(set_static_paths: Callable[[list[str]], None]) -> str | None:
    """The plotly package carries plotly.js, so the page loads nothing from another host."""
    spec = importlib.util.find_spec("plotly")
    if spec is None or spec.origin is None:
        return None
    path = str((Path(spec.origin).parent / "package_data" / "plotly.min.js").resolve())
    set_static_paths([path])
    return path


def _script(name: str, label: str, plotly_path: str | None) -> str:
    def read(file: str) -> str:
        return (_STATIC / file).read_text(encoding="utf-8")

    options = {
        "name": name,
        "label": str(label),
        "plotlyPath": plotly_path,
        "ranges": list(RANGES),
        "frame": read("frame.html"),
        "css": read("tab.css"),
    }
    return f"() => {{\n{read('charts.js')}\n{read('tab.js')}\nstartTab({json.dumps(options)});\n}}"
