"""Defines `routes()`: the routes for metrics and health, and the dashboard as a page of its own."""

from __future__ import annotations

from typing import Any

from ..manager import GPUResourceManager, get_gpu_manager
from .auth import Authorizer, Role

PREFIX = "/gradio_api/gpu-dash"
"""With server-side rendering, only paths under /gradio_api reach Python."""
NOT_CACHED = {"Cache-Control": "no-store"}


def routes(*, manager: GPUResourceManager | None = None) -> list[Any]:
    """Return the routes under `/gradio_api/gpu-dash/`: `metrics`, `health` and the dashboard's own page.

        demo.launch(app_kwargs={"routes": routes()})

    Metrics are for Prometheus, and need the token as a Bearer header. Health is open to anyone. It returns
    one word: "healthy", "degraded", "failing" or "idle". The HTTP status is 503 for "failing".
    """
    import asyncio

    from starlette.responses import PlainTextResponse, Response
    from starlette.routing import Route

    from . import attaching, prometheus
    from .api import Dashboard
    from .sources import RunningApp

    engine = (manager or get_gpu_manager())._engine
    access, exposition = Authorizer(engine.settings), prometheus.metrics_for(engine)

    async def serve_metrics(request: Any) -> Response:
        if access.role(None, request) is not Role.MAINTAINER:
            why = "Send the token as the header `Authorization: Bearer …`. GPU_DASH_TOKEN sets it."
            return PlainTextResponse(why, 401, {"WWW-Authenticate": "Bearer"} | NOT_CACHED)
        return Response(await asyncio.to_thread(exposition.text), 200, NOT_CACHED, prometheus.CONTENT_TYPE)

    async def serve_health(_: Any) -> Response:
        word = engine.verdict().word
        return PlainTextResponse(word, 503 if word == "failing" else 200, NOT_CACHED)

    return [
        Route(f"{PREFIX}/metrics", serve_metrics, include_in_schema=False),
        Route(f"{PREFIX}/health", serve_health, include_in_schema=False),
        *attaching.page_routes(Dashboard(RunningApp(engine), access)),
    ]
