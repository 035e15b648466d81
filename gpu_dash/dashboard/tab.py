"""Adds the Stats tab to a Gradio app: an empty frame, a script that fills it, and one handler."""

from __future__ import annotations

import importlib.util
import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from ..compat import gradio_internals, spaces_internals
from ..errors import GPUDashError
from ..manager import GPUResourceManager, get_gpu_manager
from . import auth
from .auth import Authorizer

if TYPE_CHECKING:
    from .api import View

_STATIC = Path(__file__).parent / "static"
_SCRIPTS = ("dom.js", "charts.js", "api.js", "settings.js", "tab.js")
_numbers = itertools.count(1)


def stats_tab(
    label: str = "Stats", *, public: bool = False, manager: GPUResourceManager | None = None
) -> Any:
    """Add a tab of health, live calls and history to the open `gr.Blocks`, and return the `gr.Tab`.

        with gr.Blocks() as demo:
            with gr.Tab("Demo"):
                ...
            stats_tab()

    Args:
        label: The tab's title.
        public: Show everyone the figures and charts. Error text, export and cancel still need a maintainer.
        manager: The manager to show. The default is the shared one from `get_gpu_manager()`.
    """
    import gradio  # noqa: F401 - the code below looks it up in sys.modules.

    from .api import LiveApp, View
    from .cache import Overviews
    from .panels import live, settings
    from .panels.advice import Adviser

    blocks = gradio_internals.open_blocks()
    if blocks is None:
        raise GPUDashError("stats_tab() must be called inside `with gr.Blocks():`, or `with demo:`.")
    if not isinstance(public, bool):  # The string "false" would open the tab to everyone.
        raise TypeError(f"public must be True or False, not {public!r}.")
    manager = manager or get_gpu_manager()
    engine = manager._engine
    access = Authorizer(engine.settings, public)
    overviews = Overviews(
        engine.history, engine.registry.specs, lambda: bool(engine.gpus), Adviser(engine.app, engine.learners)
    )
    live_app = LiveApp(
        lambda maintainer: live.panels(engine, maintainer, overviews.last_success_at),
        manager.cancel,
        lambda: settings.panels(engine),
        lambda asked: settings.change(engine, asked),
    )
    tab = attach(blocks, label, View(access, engine.history, overviews, live_app))

    def launched(app: Any) -> None:
        if not engine.settings.disable:
            engine.start()
            engine.on_serving(gradio_internals.queue_size(app))
        print_link(label, app.local_url, access)

    gradio_internals.on_launch(blocks, launched)
    return tab


def print_link(label: str, url: str | None, access: Authorizer) -> None:
    if access.made_token is not None:
        link = f"{url or '<the address of the app>'}#gpu-dash-token={quote(access.made_token)}"
        print(f"* {label}, as a maintainer: {link}", flush=True)


def attach(blocks: Any, label: str, view: View, **page_options: object) -> Any:
    import gradio as gr

    name, folded = f"gpu_dash_{next(_numbers)}", gradio_internals.follows_other_content(blocks)
    with gr.Tab(label, elem_id=f"{name}_tab") as tab:
        gr.HTML(f'<div class="gpu-dash" id="{name}"></div>', padding=False)
        # This box is never shown. The page's script posts to the box's `submit` event directly, and only
        # while the tab is in view.
        channel = gr.Textbox(visible=False)
        if auth.offers_sign_in():
            gradio_internals.enable_sign_in()
    channel.submit(
        _handler(view, gr.Request),
        channel,
        channel,
        api_name=name,
        queue=False,
        preprocess=False,
        postprocess=False,
        **gradio_internals.hidden_api_options(channel.submit),
    )
    options = {
        "name": name,
        "label": str(label),
        "folded": folded,
        "plotlyPath": _serve_plotly(gr.set_static_paths),
    }
    blocks.load(
        None,
        js=_script(options | page_options),
        queue=False,
        **gradio_internals.hidden_api_options(blocks.load),
    )
    return tab


def _handler(view: View, request_type: type) -> Callable[..., Any]:
    async def gpu_dash_stats(query: Any, request: Any) -> Any:
        return await view.answer(query, request)

    gpu_dash_stats.__annotations__ = {"request": request_type}
    spaces_internals.exempt_from_auto_wrap(gpu_dash_stats)
    return gpu_dash_stats


def _serve_plotly(set_static_paths: Callable[[list[str]], None]) -> str | None:
    """Serve the plotly package's plotly.js, so that the page needs no other host. Return its path."""
    spec = importlib.util.find_spec("plotly")
    if spec is None or spec.origin is None:
        return None
    path = str((Path(spec.origin).parent / "package_data" / "plotly.min.js").resolve())
    set_static_paths([path])
    return path


def _script(options: dict[str, object]) -> str:
    from .cache import RANGES

    def read(file: str) -> str:
        return (_STATIC / file).read_text(encoding="utf-8")

    options = options | {"ranges": list(RANGES), "frame": read("frame.html"), "css": read("tab.css")}
    return "\n".join(["() => {", *map(read, _SCRIPTS), f"startTab({json.dumps(options)});", "}"])
