"""Adds the dashboard's routes to each Gradio app that should have them, and prints the link at launch."""

from __future__ import annotations

import sys
import threading
import zlib
from typing import Any
from urllib.parse import quote

from ..compat import gradio_queue, gradio_server
from ..core import environment
from ..runtime.engine import Engine
from . import address, endpoints
from .api import Dashboard
from .routes import PREFIX


class Attachment:
    """A dashboard that belongs to an app. It is kept among the Blocks' startup events, and Gradio calls it.

    Args:
        tab_id: The element id of its Stats tab, or `None` if only `routes()` has added it.
    """

    def __init__(self, dashboard: Dashboard, label: str, tab_id: str | None) -> None:
        self.dashboard, self.label, self.tab_id = dashboard, label, tab_id
        self.blocks: Any = None
        """The Blocks of the latest app that was created with this dashboard. That is the one being served."""

    async def __call__(self) -> None:
        engine, token = self.dashboard.source.engine, self.dashboard.access.made_token
        if engine is not None and not engine.settings.disable:
            engine.start()
            self._note_address(engine)
            engine.watch_queue(self.blocks)
            engine.on_serving(gradio_queue.queue_size(self.blocks))
        if not environment.is_space():
            self._print_link(token)

    def _print_link(self, made_token: str | None) -> None:
        """Print the dashboard's address. A token that the maintainer chose is never printed."""
        app_url = getattr(self.blocks, "local_url", None) or "<the address of the app>"
        tab = "" if _attachments(self.blocks)[:1] in ([], [self]) else f"?tab={self.tab_id}"
        link = f"{app_url.rstrip('/')}{PREFIX}/{tab}"
        if made_token is None:
            print(f"* {self.label}, which GPU_DASH_TOKEN opens: {link}", flush=True)
        else:
            print(f"* {self.label}, as a maintainer: {link}#gpu-dash-token={quote(made_token)}", flush=True)

    def _note_address(self, engine: Engine) -> None:
        """Tell the alerts which page to link to, and `gpu-dash status` where to find the app."""
        local_url = (getattr(self.blocks, "local_url", None) or "").rstrip("/")
        space_url = next((f"https://{host}" for host in environment.space_hosts()), None)
        if engine.outbox is not None and (
            app_url := gradio_server.public_url(self.blocks, space_url) or local_url
        ):
            engine.outbox.page_url = f"{app_url}{PREFIX}/"
        if local_url and not environment.is_space():
            arguments = engine.settings, environment.is_emulated(), local_url
            threading.Thread(target=address.write, args=arguments, daemon=True).start()  # The disk may hang.


def new_tab_id(blocks: Any, label: str, dashboard: Dashboard) -> str:
    """Return an element id for a new tab. A reload or a restart keeps it, so open pages keep working."""
    kind = zlib.crc32(ascii((label, dashboard.access.is_public)).encode())
    return f"gpu_dash_{kind:x}_{len(_attachments(blocks))}"


def attach_tab(blocks: Any, dashboard: Dashboard, label: str, tab_id: str) -> None:
    """Serve `dashboard` with whichever app comes to contain `blocks`."""
    gradio_server.startup_events(blocks).append(Attachment(dashboard, label, tab_id))
    gradio_server.on_app_created(_add_routes)


def page_routes(dashboard: Dashboard) -> list[Any]:
    """Return the routes of `dashboard`, for an app that may have no Stats tab."""
    if "gradio" in sys.modules:
        gradio_server.on_app_created(_add_routes)
    return list(endpoints.routes_for(dashboard, _choose))


def _attachments(blocks: Any) -> list[Attachment]:
    events = [] if blocks is None else gradio_server.startup_events(blocks)
    return [event for event in events if isinstance(event, Attachment)]


def _add_routes(app: Any, blocks: Any, given_routes: list[Any]) -> None:
    routes = app.router.routes
    # `gr.Server` ignores the routes in `app_kwargs`. Ours go ahead of any route that matches every path.
    routes[:0] = [r for r in given_routes if getattr(r, "path", "").startswith(PREFIX) and r not in routes]
    served = next((route.dashboard for route in routes if isinstance(route, endpoints.DashboardRoute)), None)
    if not (attachments := _attachments(blocks)) and served is not None:
        attachments = [Attachment(served, "Stats", None)]
        gradio_server.startup_events(blocks).extend(attachments)
    if attachments and served is None:
        routes[:0] = endpoints.routes_for(attachments[0].dashboard, _choose)
    for attachment in attachments:
        attachment.blocks = blocks


def _choose(request: Any, default: Dashboard) -> Dashboard:
    """Return the dashboard of the tab that a request names, or else of the app's first tab.

    The tabs are looked up at each request, because Gradio's reload mode replaces them and keeps the routes.
    """
    tabs = _attachments(gradio_server.served_blocks(request.app))
    named = [each for each in tabs if each.tab_id == request.query_params.get("tab", "")]
    return next((each.dashboard for each in named or tabs), default)
