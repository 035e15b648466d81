"""Everything that the library knows about the insides of Gradio.

A test fails when one of these names moves. At run time, a missing name turns off only the feature that needs
it, with a warning. Nothing here imports Gradio if the app has not.
"""

from __future__ import annotations

import copyreg
import functools
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any

from ..core.records import Source
from .private_names import private_name, warn_missing

_SOURCES: dict[str | None, Source] = {"app": "browser", "mcp": "mcp"}
_HANDLER_THREAD = "AnyIO worker thread"

_variables: dict[str, Any] = {}


def _variable(name: str, feature: str) -> Any:
    if (variable := _variables.get(name)) is None and "gradio.context" in sys.modules:
        variable = _variables[name] = private_name("gradio.context", f"LocalContext.{name}", feature)
    return variable


def _local(name: str, feature: str) -> Any:
    variable = _variable(name, feature)
    return None if variable is None else variable.get(None)


def request_source() -> Source:
    """Who made the request that this thread serves. The client says so itself, so it is only a label."""
    request = _local("request", "the source of calls")
    if request is None:
        return "python"
    headers = getattr(request, "headers", None) or {}
    return _SOURCES.get(headers.get("x-gradio-user"), "api")


class Event:
    """A request in Gradio's queue, whose handler is running."""

    def __init__(
        self, event: Any, jobs: list[Any], place: int, analytics: dict[str, Any], task: Any = None
    ) -> None:
        self._event, self._jobs, self._place, self._analytics = event, jobs, place, analytics
        self._task = task

    def was_stopped(self) -> bool:
        """It has lost its place among the running jobs, and not by finishing, which notes a time first."""
        if self._task is not None:
            return bool(self._task.cancelled())
        running = self._event is not None and self._event in (self._jobs[self._place] or ())
        return not running and self._analytics.get("process_time") is None

    def has_lost_its_visitor(self) -> bool:
        return not getattr(self._event, "alive", True)


def current_event() -> Event | None:
    event_id, blocks = _local("event_id", "Stop"), _local("blocks", "Stop")
    if event_id is None or blocks is None:
        return None
    in_handler = threading.current_thread().name == _HANDLER_THREAD
    try:
        jobs, analytics = blocks._queue.active_jobs, blocks._queue.event_analytics.get(event_id)
        if analytics is None:
            return None
        analytics["process_time"]
        for place, job in enumerate(jobs):
            for event in job or ():
                if event._id == event_id:
                    task = None if in_handler else _task_of(blocks._queue, event_id)
                    return Event(event, jobs, place, analytics, task)
    except (AttributeError, KeyError):
        warn_missing("Queue.active_jobs or event_analytics", "Stop for plain functions")
        return None
    # It is over. The handler's own thread runs on after a Stop; any other is work meant to outlive it.
    return Event(None, jobs, 0, analytics) if in_handler else None


def _task_of(queue: Any, event_id: str) -> Any:
    """Work in the background can see its handler raise, and only the task tells that apart from a Stop."""
    return next((t for t in reversed(list(queue._asyncio_tasks)) if t.get_name().endswith(event_id)), None)


def queue_size(blocks: Any = None) -> int | None:
    """How many events may wait, in this app or in that of the request. `None` for any number."""
    try:
        size = (blocks or _local("blocks", "advice on the queue"))._queue.max_size
    except AttributeError:
        warn_missing("Queue.max_size", "advice on the queue")
        return None
    return size if isinstance(size, int) and 0 < size < 2**31 else None


def warn_visitor(title: str, text: str) -> None:
    if _local("event_id", "toasts") is not None:
        sys.modules["gradio"].Warning(text, title=title)


def capture() -> dict[str, Any]:
    """What a worker needs of this request, for progress and toasts to find their visitor."""
    if "gradio.context" not in sys.modules:
        return {}
    return {
        name: _local(name, "progress and toasts") for name in ("event_id", "in_event_listener", "progress")
    }


def restore(captured: dict[str, Any]) -> None:
    for name, value in captured.items():
        if (variable := _variable(name, "progress and toasts")) is not None:
            variable.set(value)


class _Relay:
    """In a worker, it stands for both the Blocks and its queue, whose threads the fork left behind."""

    def __init__(self, send: Callable[..., None]) -> None:
        self._queue = self
        self.set_progress = lambda *args, **kwargs: send("set_progress", args, kwargs)
        self.log_message = lambda *args, **kwargs: send("log_message", args, kwargs)
        self.is_running = self.has_launched = False


def relay_to(send: Callable[..., None]) -> None:
    """Have this context's progress and toasts go to `send`, whose arguments are for `replay`."""
    if (variable := _variable("blocks", "progress and toasts")) is not None:
        variable.set(_Relay(send))


def replay(method: str, args: Any, kwargs: Any) -> None:
    if (blocks := _local("blocks", "progress and toasts")) is not None:
        try:
            getattr(blocks._queue, method)(*args, **kwargs)
        except AttributeError:
            warn_missing(f"Queue.{method}", "progress and toasts from a worker")


def make_progress_picklable() -> None:
    if "gradio.helpers" in sys.modules:
        _leave_iterators_behind()


@functools.cache
def _leave_iterators_behind() -> None:
    """A `gr.Progress` holds the iterators that it tracks, which cannot be pickled."""
    tracked = private_name("gradio.helpers", "TrackedIterable", "progress from a worker")
    if tracked is not None:
        copyreg.pickle(
            tracked, lambda t: (object.__new__, (tracked,), vars(t) | {"iterable": None, "_tqdm": None})
        )


def open_blocks() -> Any:
    """The `gr.Blocks` whose `with` block we are in, or `None`."""
    return private_name("gradio.context", "Context.root_block", "the Stats tab")


def unlisted(listener: Callable[..., Any]) -> dict[str, Any]:
    """The options that keep an event out of the API page and the MCP tools. They do not block a call."""
    if "api_visibility" in inspect.signature(listener).parameters:
        return {"api_visibility": "private"}
    return {"show_api": False}


def on_launch(blocks: Any, callback: Callable[[Any], None]) -> None:
    """Call back with the Blocks that is served, once it is; or at once, if that cannot be known."""
    events = getattr(blocks, "extra_startup_events", None)
    if events is None:
        warn_missing("Blocks.extra_startup_events", "the app's address in the Stats link")
        callback(blocks)
        return

    async def launched() -> None:
        # Blocks that are rendered into others pass their events up, and only the outermost is launched.
        every = private_name("gradio", "Blocks.get_instances", "the app's address in the Stats link")
        apps = [app for app in (every() if every else [blocks]) if launched in app.extra_startup_events]
        callback(next((app for app in apps if app.local_url), blocks))

    events.append(launched)


def enable_sign_in() -> None:
    """Have Gradio serve its sign-in routes, which it does for an app that holds a LoginButton.

    This one is hidden and has no events: a working one takes a place in the queue at every page load.
    """
    kind = sys.modules["gradio"].LoginButton
    button = kind.__new__(kind)
    button.activate = lambda: None
    button.__init__(visible=False)


def follows_other_content(blocks: Any) -> bool:
    """Whether a tab that is added now would stand alone below the app, and so be open for every visitor."""
    gradio = sys.modules["gradio"]
    parent = private_name("gradio.context", "Context.block", "folding a lone Stats tab") or blocks
    siblings = getattr(parent, "children", [])
    return bool(siblings) and not isinstance(siblings[-1], gradio.Tab)
