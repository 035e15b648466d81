"""Everything that the library knows about the insides of Gradio.

tests/test_private_names.py fails when one of these names moves. At run time a missing name costs the one
feature that needs it, with a warning. Nothing here imports Gradio if the app has not.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

from ._optional import private_name, warn_missing
from .records import Source

_SOURCES: dict[str | None, Source] = {"app": "browser", "mcp": "mcp"}


def _local(name: str, feature: str) -> Any:
    if "gradio.context" not in sys.modules:
        return None
    variable = private_name("gradio.context", f"LocalContext.{name}", feature)
    return None if variable is None else variable.get(None)


def request_source() -> Source:
    """Who made the request that this thread serves. The client says so itself, so it is only a label."""
    request = _local("request", "the source of calls")
    if request is None:
        return "python"
    headers = getattr(request, "headers", None) or {}
    return _SOURCES.get(headers.get("x-gradio-user"), "api")


def open_blocks() -> Any:
    """The `gr.Blocks` whose `with` block we are in, or `None`."""
    return private_name("gradio.context", "Context.root_block", "the Stats tab")


def unlisted(listener: Callable[..., Any]) -> dict[str, Any]:
    """The options that keep an event out of the API page and the MCP tools. They do not block a call."""
    if "api_visibility" in inspect.signature(listener).parameters:
        return {"api_visibility": "private"}
    return {"show_api": False}


def on_launch(blocks: Any, callback: Callable[[str | None], None]) -> None:
    """Call back with the app's URL once it is served, or with `None` if that cannot be known."""
    events = getattr(blocks, "extra_startup_events", None)
    if events is None:
        warn_missing("Blocks.extra_startup_events", "the app's address in the Stats link")
        callback(None)
        return

    async def launched() -> None:
        # Blocks that are rendered into others pass their events up, and only the outermost is launched.
        every = private_name("gradio", "Blocks.get_instances", "the app's address in the Stats link")
        apps = [app for app in (every() if every else [blocks]) if launched in app.extra_startup_events]
        callback(next((app.local_url for app in apps if app.local_url), None))

    events.append(launched)
