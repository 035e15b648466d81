"""Every use of the private names of Gradio's queue: who waits in it, for how long, and whom it turns away.

Gradio keeps neither a refusal nor the time at which an event left the queue, so `patch` wraps two methods of
its `Queue` class. They write their times into the ASGI scope of the event's HTTP request, where the handler's
thread can read them. `patch` also wraps the function behind the Stop button, to learn which events it stops.
"""

from __future__ import annotations

import functools
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from ..core import clock
from .gradio_internals import context_value
from .private_names import optional, private_name, warn_missing

_HANDLER_THREAD = "AnyIO worker thread"
_QUEUED_AT = "gpu_dash.queued_at"
_WAITED_S = "gpu_dash.waited_s"
_WAITS = "the time in Gradio's queue"
_REFUSALS = "records of the visitors whom Gradio's queue turns away"
_STOPS = "Stop for plain functions"

_stopped_ids: deque[str] = deque(maxlen=1000)
"""The ids of the latest events that visitors have stopped."""
_patch_once = threading.Lock()
_first_of_batch: ContextVar[tuple[Any, str | None]] = ContextVar("gpu_dash_batch", default=(None, None))
"""The HTTP request and the user of a batch's first event. Gradio 5 gives a batch's handler no request.

It is set just before Gradio creates the batch's task, so the task and the handler's thread inherit it.
"""


class Refusal(NamedTuple):
    """A request that a full queue has turned away."""

    queue: Any
    handler: Callable[..., Any] | None
    http_request: Any
    username: str | None


class Event:
    """A request in Gradio's queue, whose handler is running."""

    def __init__(
        self, event: Any, jobs: list[Any], index: int, analytics: dict[str, Any], task: Any = None
    ) -> None:
        self._event, self._jobs, self._index, self._analytics = event, jobs, index, analytics
        self._task = task

    def was_stopped(self) -> bool:
        """Return whether the visitor pressed Stop, or Gradio cancelled the event for another reason.

        Only `_stopped_ids` shows a Stop at once: since anyio 4.17, a stopped event stays among the running
        jobs until its handler returns. The other tests notice a server that is closing, and a Stop that
        `patch` did not see. Gradio removes a cancelled event without setting its `process_time`.
        """
        if self._event is not None and self._event._id in _stopped_ids:
            return True
        if self._task is not None:
            return bool(self._task.cancelled())
        running = self._event is not None and self._event in (self._jobs[self._index] or ())
        return not running and self._analytics.get("process_time") is None

    def is_disconnected(self) -> bool:
        return not getattr(self._event, "alive", True)


def current_event() -> Event | None:
    """Return the Gradio event that this code is handling, or `None` if there is none to watch."""
    event_id, blocks = context_value("event_id", "Stop"), context_value("blocks", "Stop")
    if event_id is None or blocks is None:
        return None
    in_handler = threading.current_thread().name == _HANDLER_THREAD
    try:
        jobs, analytics = blocks._queue.active_jobs, blocks._queue.event_analytics.get(event_id)
        if analytics is None:
            return None
        analytics["process_time"]
        for index, job in enumerate(jobs):
            for event in job or ():
                if event._id == event_id:
                    task = None if in_handler else _task_of(blocks._queue, event_id)
                    return Event(event, jobs, index, analytics, task)
    except (AttributeError, KeyError):
        warn_missing("Queue.active_jobs or event_analytics", _STOPS)
        return None
    # The event has ended. If its handler is still running, the visitor pressed Stop. Any other thread is
    # background work that is meant to outlive the event.
    return Event(None, jobs, 0, analytics) if in_handler else None


def _task_of(queue: Any, event_id: str) -> Any:
    """Return the asyncio task that processes the event.

    A call on a background thread needs the task. Only the task shows whether the event ended because of Stop
    or because its handler raised.
    """
    return next((t for t in reversed(list(queue._asyncio_tasks)) if t.get_name().endswith(event_id)), None)


def queue_size(blocks: Any = None) -> int | None:
    """Return the queue's `max_size` for `blocks`, or for the current request's app. `None` means no limit."""
    try:
        size = (blocks or context_value("blocks", "advice on the queue"))._queue.max_size
    except AttributeError:
        warn_missing("Queue.max_size", "advice on the queue")
        return None
    return size if isinstance(size, int) and 0 < size < 2**31 else None


def queue_of(blocks: Any = None) -> Any:
    """Return the queue of `blocks`, or of the current request's app. Return `None` if there is none."""
    if blocks is None and (blocks := context_value("blocks", _WAITS)) is None:
        return None
    if (queue := getattr(blocks, "_queue", None)) is None:
        warn_missing("Blocks._queue", _WAITS)
    return queue


def waiting_events(queue: Any) -> list[tuple[Callable[..., Any] | None, float]]:
    """Return the handler of each event that waits in `queue`, and the seconds that it has waited."""
    with optional("the list of visitors in Gradio's queue"):
        now, lines = clock.now(), list(queue.event_queue_per_concurrency_id.values())
        events = [event for line in lines for event in list(line.queue)]
        times = [(event.fn.fn, _queued_at(queue, event)) for event in events]
        return [(handler, max(0.0, now - at)) for handler, at in times if at is not None]
    return []


def unwrap_request(request: Any) -> tuple[Any, str | None]:
    """Return the HTTP request inside a `gr.Request`, and its signed-in user. Either can be `None`."""
    with optional("visitors and their time in Gradio's queue"):
        return _first_of_batch.get() if request.request is None else (request.request, request.username)
    return None, None


def take_wait_s(http_request: Any, queue: Any) -> float | None:
    """Return how long the request waited in the queue. Only the first caller gets it, so it counts once."""
    with optional(_WAITS):
        scope = http_request.scope
        if _QUEUED_AT not in scope:
            return _wait_before_patch(http_request, queue)
        waited_s: float | None = scope.pop(_WAITED_S, None)
        return waited_s
    return None


def patch(on_refusal: Callable[[Refusal], None]) -> None:
    """Make every queue time its events, and report refusals and stops. It acts once Gradio is imported."""
    if "gradio.queueing" not in sys.modules or not _patch_once.acquire(blocking=False):
        return
    push = private_name("gradio.queueing", "Queue.push", _REFUSALS)
    get_events = private_name("gradio.queueing", "Queue.get_events", _WAITS)
    cancel_tasks = private_name("gradio.routes", "cancel_tasks", _STOPS)
    if push is not None:
        sys.modules["gradio.queueing"].Queue.push = _reporting_push(push, on_refusal)
    if get_events is not None:
        sys.modules["gradio.queueing"].Queue.get_events = _timing_get_events(get_events)
    if cancel_tasks is not None:
        vars(sys.modules["gradio.routes"])["cancel_tasks"] = _noting_cancel_tasks(cancel_tasks)


def _noting_cancel_tasks(cancel_tasks: Callable[..., Any]) -> Callable[..., Any]:
    import asyncio  # It is slow to import, but Gradio has already done so.

    @functools.wraps(cancel_tasks)
    async def noting_cancel_tasks(*args: Any, **kwargs: Any) -> Any:
        with optional(_STOPS):
            names = (task.get_name().partition("<gradio-sep>") for task in asyncio.all_tasks())
            _stopped_ids.extend([event_id for task_id, _, event_id in names if task_id in args[0]])
        return await cancel_tasks(*args, **kwargs)

    return noting_cancel_tasks


def _reporting_push(push: Callable[..., Any], on_refusal: Callable[[Refusal], None]) -> Callable[..., Any]:
    @functools.wraps(push)
    async def reporting_push(queue: Any, *args: Any, **kwargs: Any) -> Any:
        result = await push(queue, *args, **kwargs)
        with optional(_REFUSALS):
            given = dict(zip(("body", "request", "username"), args, strict=False)) | kwargs
            if result[0]:
                given["request"].scope[_QUEUED_AT] = clock.now()
            elif result[2] == "queue_full" and (listener := _listener(queue, given["body"])) is not None:
                on_refusal(Refusal(queue, listener.fn, given["request"], given["username"]))
        return result

    return reporting_push


def _timing_get_events(get_events: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(get_events)
    def timing_get_events(queue: Any, *args: Any, **kwargs: Any) -> Any:
        if (taken := get_events(queue, *args, **kwargs)) is not None:
            with optional(_WAITS):
                events, is_batch = taken[:2]
                _first_of_batch.set((events[0].request, events[0].username) if is_batch else (None, None))
                for event in events:
                    if (at := _queued_at(queue, event)) is not None:
                        event.request.scope.update({_QUEUED_AT: at, _WAITED_S: max(0.0, clock.now() - at)})
        return taken

    return timing_get_events


def _listener(queue: Any, body: Any) -> Any:
    """Return the event listener that a request asks for, or `None` if the app has no such listener.

    Gradio's own look-up creates a session, and in a flood those would push out the sessions of real visitors.
    """
    blocks = queue.server_app.get_blocks()  # In reload mode, `queue.blocks` can be the app before the edit.
    session = blocks.state_holder.session_data.get(body.session_hash)
    return (blocks.fns if session is None else session.blocks_config.fns).get(body.fn_index)


def _queued_at(queue: Any, event: Any) -> float | None:
    """Return when the event joined the queue, by `clock.now()`."""
    at: float | None = event.request.scope.get(_QUEUED_AT)
    if at is None and (analytics := queue.event_analytics.get(event._id)) is not None:
        at = clock.now() - (time.time() - analytics["time"])  # It joined before `patch`.
    return at


def _wait_before_patch(http_request: Any, queue: Any) -> float | None:
    """Return the wait of an event that began before `patch`, or `None` if the request was never queued.

    `patch` is that late if the app decorates its functions before it imports Gradio. Gradio keeps the start
    times of a listener's running events, but not whose they are, so the wait is known if only one can fit.
    """
    running = (event for job in list(queue.active_jobs) for event in job or ())
    event = next((event for event in running if event.request is http_request), None)
    if event is None or (analytics := queue.event_analytics.get(event._id)) is None:
        return None
    http_request.scope[_QUEUED_AT] = None
    starts = queue.event_queue_per_concurrency_id[event.concurrency_id].start_times_per_fn.get(event.fn, ())
    waits: list[float] = [at - analytics["time"] for at in list(starts) if at >= analytics["time"]]
    return waits[0] if len(waits) == 1 else None
