"""Gradio's private names for building and serving an app, which the dashboard needs to attach itself."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from .private_names import optional, private_name, warn_missing

_FEATURE = "the dashboard"


def open_blocks() -> Any:
    """Return the `gr.Blocks` whose `with` block is running, or `None`."""
    return private_name("gradio.context", "Context.root_block", _FEATURE)


def hidden_api_options(listener: Callable[..., Any]) -> dict[str, Any]:
    """Return the options that hide an event from the API page and MCP."""
    if "api_visibility" in inspect.signature(listener).parameters:
        return {"api_visibility": "private"}
    return {"show_api": False}


@functools.cache
def on_app_created(callback: Callable[[Any, Any, list[Any]], None]) -> None:
    """Call `callback` with each web app that Gradio creates, its Blocks and the routes in its `app_kwargs`.

    This is the only step that `launch`, `mount_gradio_app` and `gr.Server` have in common.
    """
    create_app = private_name("gradio.routes", "App.create_app", _FEATURE)
    if create_app is None:
        return

    @functools.wraps(create_app)
    def create_and_report(*args: Any, **kwargs: Any) -> Any:
        app = create_app(*args, **kwargs)
        with optional(_FEATURE):
            callback(app, app.get_blocks(), list((kwargs.get("app_kwargs") or {}).get("routes") or ()))
        return app

    private_name("gradio.routes", "App", _FEATURE).create_app = staticmethod(create_and_report)


class _Launched(BaseException):
    pass


@contextlib.contextmanager
def stopping_at_launch() -> Iterator[None]:
    """Leave the block as soon as its code launches a Gradio app. The app is not served."""
    import gradio

    def stop(*args: Any, **kwargs: Any) -> None:
        raise _Launched

    original, gradio.Blocks.launch = gradio.Blocks.launch, stop
    try:
        with contextlib.suppress(_Launched):
            yield
    finally:
        gradio.Blocks.launch = original


def startup_events(blocks: Any) -> list[Any]:
    """Return the list of async functions that Gradio calls once `blocks` is being served.

    A Blocks that is rendered inside another passes its list on to the outer one.
    """
    events: list[Any] | None = getattr(blocks, "extra_startup_events", None)
    if events is None:
        warn_missing("Blocks.extra_startup_events", _FEATURE)
    return [] if events is None else events


def public_url(blocks: Any, origin: str | None) -> str | None:
    """Return the app's `root_path` if that is a whole URL, or else its address on the server at `origin`."""
    if (root := str(getattr(blocks, "root_path", None) or "")).startswith(("http://", "https://")):
        return root.rstrip("/")
    return origin and origin + (getattr(blocks, "custom_mount_path", None) or "").rstrip("/")


def served_blocks(app: Any) -> Any:
    """Return the Blocks that a web app serves now, or `None` if it is not a Gradio app."""
    return getattr(app, "blocks", None)


async def is_logged_in(request: Any) -> bool:
    """Return whether a request passes the app's own `auth` or `auth_dependency`, if it has either.

    If a private name has moved, this raises, so that the request fails and is not let in.
    """
    app, routes = request.app, sys.modules.get("gradio.routes")
    if routes is None or not isinstance(app, routes.App):
        return True
    if hasattr(app, "is_authenticated"):
        return bool(await app.is_authenticated(request))
    if app.auth_dependency is not None:  # Gradio 5 has the same rule, but only inside its own routes.
        user = app.auth_dependency(request)
        return (await user if inspect.isawaitable(user) else user) is not None
    cookies = (f"access-token-{app.cookie_id}", f"access-token-unsecure-{app.cookie_id}")
    return app.auth is None or any(request.cookies.get(name) in app.tokens for name in cookies)


def enable_sign_in() -> None:
    """Make Gradio serve its sign-in routes, by adding a LoginButton to the app.

    The button is hidden and has no events, because a working button takes a place in the queue at every page
    load.
    """
    kind = sys.modules["gradio"].LoginButton
    button = kind.__new__(kind)
    button.activate = lambda: None
    button.__init__(visible=False)


def follows_other_content(blocks: Any) -> bool:
    """Return whether a tab added now would follow content on its page that is not a tab.

    Such a tab would be the only one in its group, so it would be open for every visitor.
    """
    gradio = sys.modules["gradio"]
    parent = private_name("gradio.context", "Context.block", "folding a lone Stats tab") or blocks
    page = getattr(blocks, "current_page", None)
    siblings = [child for child in getattr(parent, "children", []) if getattr(child, "page", page) == page]
    return bool(siblings) and not isinstance(siblings[-1], gradio.Tab)
