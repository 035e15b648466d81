"""The dashboard's HTTP endpoints: its page, its static files, its actions and the app's status."""

from __future__ import annotations

import importlib.util
import json
from collections.abc import Awaitable, Callable
from pathlib import Path

from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route

from ..compat import gradio_server
from . import status
from .api import ACTIONS, Dashboard
from .auth import Role
from .rendering import render
from .routes import NOT_CACHED, PREFIX
from .static_files import StaticFiles

MAX_BODY_BYTES = 2**18

_PAGE_HEADERS = NOT_CACHED | {
    "Content-Security-Policy": "script-src 'self'; object-src 'none'; base-uri 'none'"
}


class DashboardRoute(Route):
    """A route of the dashboard. Unlike other added routes, it is behind the app's own `launch(auth=…)`."""

    def __init__(
        self, path: str, method: str, answer: Callable[[Request], Awaitable[Response]], dashboard: Dashboard
    ) -> None:
        async def endpoint(request: Request) -> Response:
            if not await gradio_server.is_logged_in(request):
                return HTMLResponse(render("log_in.html"), 401, NOT_CACHED)
            return await answer(request)

        super().__init__(PREFIX + path, endpoint, methods=[method], include_in_schema=False)
        self.dashboard = dashboard


def routes_for(dashboard: Dashboard, choose: Callable[[Request, Dashboard], Dashboard]) -> list[Route]:
    """Return the dashboard's routes. `choose` picks a request's dashboard, as an app may have several."""

    async def act(request: Request) -> Response:
        if (name := request.path_params["name"]) not in ACTIONS:
            return PlainTextResponse(f"The actions are {', '.join(ACTIONS)}.", 404)
        data = b""
        async for chunk in request.stream():
            if len(data := data + chunk) > MAX_BODY_BYTES:
                return PlainTextResponse(f"A request may have at most {MAX_BODY_BYTES:,} bytes.", 413)
        try:
            body = json.loads(data)
        except (ValueError, RecursionError):
            body = None
        if not isinstance(body, dict):
            return PlainTextResponse("The request must be a JSON object.", 400)
        code, answer = await choose(request, dashboard).act(name, body, request)
        return Response(json.dumps(answer), code, NOT_CACHED, "application/json")

    async def serve_status(request: Request) -> Response:
        chosen = choose(request, dashboard)
        role = chosen.access.role(None, request)
        # The token opens this route whatever the app's own log-in, as it opens the metrics.
        if role is Role.VIEWER and not await gradio_server.is_logged_in(request):
            role = Role.STRANGER
        answer = await status.answer(chosen.source, role, "details" in request.query_params)
        return Response(json.dumps(answer), 200 if role else 403, NOT_CACHED, "application/json")

    return [
        Route(f"{PREFIX}/status", serve_status, include_in_schema=False),
        DashboardRoute("", "GET", _add_slash, dashboard),
        DashboardRoute("/", "GET", _page, dashboard),
        DashboardRoute("/static/{path:path}", "GET", _static_files().serve, dashboard),
        DashboardRoute("/actions/{name}", "POST", act, dashboard),
    ]


async def _add_slash(request: Request) -> Response:
    """Redirect with a relative address, because behind a proxy the app does not know its own."""
    return RedirectResponse(f"gpu-dash/?{request.url.query}".removesuffix("?"))


async def _page(_: Request) -> Response:
    return HTMLResponse(render("page.html"), headers=_PAGE_HEADERS)


def _static_files() -> StaticFiles:
    folder = Path(__file__).parent / "static"
    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*.*")}
    # The plotly package's own copy is served, so that the page needs no other host.
    if (plotly := importlib.util.find_spec("plotly")) is not None and plotly.origin is not None:
        paths["plotly.min.js"] = Path(plotly.origin).parent / "package_data" / "plotly.min.js"
    return StaticFiles(paths)
