"""The uses of Gradio's private names, except those of its queue, which are in gradio_queue.py.

A test fails when one of these names moves. At run time, a missing name turns off only the feature that needs
it, with a warning. Nothing here imports Gradio unless the app has already imported it.
"""

from __future__ import annotations

import copyreg
import functools
import sys
from collections.abc import Callable
from typing import Any

from ..core.records import Source
from ..core.visitors import Caller
from .gradio_server import served_blocks
from .private_names import optional, private_name, warn_missing

_SOURCES: dict[str | None, Source] = {"app": "browser", "mcp": "mcp"}

_variables: dict[str, Any] = {}


def _context_variable(name: str, feature: str) -> Any:
    """Return the context variable `LocalContext.<name>`, or `None` if it is not available."""
    if (variable := _variables.get(name)) is None and "gradio.context" in sys.modules:
        variable = _variables[name] = private_name("gradio.context", f"LocalContext.{name}", feature)
    return variable


def context_value(name: str, feature: str) -> Any:
    """Return the value of `LocalContext.<name>`, or `None` outside a request."""
    variable = _context_variable(name, feature)
    return None if variable is None else variable.get(None)


def current_request() -> Any:
    """Return the `gr.Request` that this code is handling, or `None` for a call from Python code."""
    return context_value("request", "the source of calls")


def enter_request(http_request: Any) -> None:
    """Make an HTTP request the current one in this context, as Gradio does for a handler.

    `spaces` takes the visitor's token from the request, and the server's sockets to close from the Blocks.
    """
    with optional(feature := "the maintainer's own quota in the self-test"):
        _context_variable("request", feature).set(sys.modules["gradio"].Request(http_request))
        _context_variable("blocks", feature).set(served_blocks(http_request.app))


def source_of(request: Any) -> Source:
    """Return where a `gr.Request` or an HTTP request came from: a browser, the API or MCP.

    The client reports this in a header and could fake it, so use it only as a label.
    """
    headers = getattr(request, "headers", None) or {}
    return _SOURCES.get(headers.get("x-gradio-user") if hasattr(headers, "get") else None, "api")


def caller_of(http_request: Any, username: str | None) -> Caller:
    """Return what an HTTP request says about who sent it."""
    with optional("visitors"):
        peer = None if http_request.client is None else http_request.client.host
        return Caller(peer, ",".join(http_request.headers.getlist("x-forwarded-for")), username)
    return Caller(None)


def warn_visitor(title: str, text: str) -> None:
    if context_value("event_id", "toasts") is not None:
        sys.modules["gradio"].Warning(text, title=title)


def capture_request() -> dict[str, Any]:
    """Return the request state that a worker needs, so that progress and toasts reach the right visitor."""
    if "gradio.context" not in sys.modules:
        return {}
    return {
        name: context_value(name, "progress and toasts")
        for name in ("event_id", "in_event_listener", "progress")
    }


def restore_request(captured: dict[str, Any]) -> None:
    """Apply, in a worker, the request state that `capture_request` returned."""
    for name, value in captured.items():
        if (variable := _context_variable(name, "progress and toasts")) is not None:
            variable.set(value)


class _Relay:
    """Replaces both the Blocks and its queue in a worker, where the real queue's threads do not exist."""

    def __init__(self, send: Callable[..., None]) -> None:
        self._queue = self
        self.set_progress = lambda *args, **kwargs: send("set_progress", args, kwargs)
        self.log_message = lambda *args, **kwargs: send("log_message", args, kwargs)
        self.is_running = self.has_launched = False


def relay_to(send: Callable[..., None]) -> None:
    """In a worker, pass progress and toasts to `send`. The parent then delivers them with `replay`."""
    if (variable := _context_variable("blocks", "progress and toasts")) is not None:
        variable.set(_Relay(send))


def replay(method: str, args: Any, kwargs: Any) -> None:
    """In the parent, deliver a progress update or a toast that a worker has sent."""
    if (blocks := context_value("blocks", "progress and toasts")) is not None:
        try:
            getattr(blocks._queue, method)(*args, **kwargs)
        except AttributeError:
            warn_missing(f"Queue.{method}", "progress and toasts from a worker")


def make_progress_picklable() -> None:
    if "gradio.helpers" in sys.modules:
        _register_progress_pickler()


@functools.cache
def _register_progress_pickler() -> None:
    """Pickle a `gr.Progress` without the iterators that it tracks, which cannot be pickled."""
    tracked = private_name("gradio.helpers", "TrackedIterable", "progress from a worker")
    if tracked is not None:
        copyreg.pickle(
            tracked, lambda t: (object.__new__, (tracked,), vars(t) | {"iterable": None, "_tqdm": None})
        )
