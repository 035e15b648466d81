"""Serves a fixed set of files without Gradio's thread pool.

Starlette's own `StaticFiles` reads on that pool. While the app's calls occupy all its threads, the dashboard
could then not be opened.
"""

from __future__ import annotations

import asyncio
import hashlib
from pathlib import Path

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".html": "text/html"}


class StaticFiles:
    def __init__(self, paths: dict[str, Path]) -> None:
        self._paths = {name: path for name, path in paths.items() if path.suffix in _MEDIA_TYPES}

    async def serve(self, request: Request) -> Response:
        if (path := self._paths.get(request.path_params["path"])) is None:
            return PlainTextResponse("There is no such file.", 404)
        stat = path.stat()
        tag = hashlib.sha256(f"{stat.st_mtime_ns} {stat.st_size}".encode()).hexdigest()[:16]
        # The browser asks each time whether a file has changed, so that old and new modules never mix.
        headers = {"ETag": f'"{tag}"', "Cache-Control": "private, no-cache"}
        if tag in request.headers.get("if-none-match", ""):
            return Response(None, 304, headers)
        return Response(await asyncio.to_thread(path.read_bytes), 200, headers, _MEDIA_TYPES[path.suffix])
