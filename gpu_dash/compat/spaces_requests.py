"""Patches the `spaces` client to follow each request, from ZeroGPU's queue to its worker and its release."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from multiprocessing.process import BaseProcess
from typing import Any

import psutil

from .private_names import optional, private_name


class Request:
    """Tracks one call's request to ZeroGPU's scheduler.

    The `spaces` client does not expose a request's progress, so our patches of the client set these fields.
    """

    def __init__(self, is_wanted: Callable[[], bool]) -> None:
        self.is_wanted = is_wanted
        self.token: str | None = None
        self.on_grant: Callable[[], None] = lambda: None
        self.on_fork: Callable[[int], None] = lambda pid: None
        self.released = False
        self.api: Any = None

    def is_dead_worker_error(self, error: Exception) -> bool:
        """Return whether `error` means that the worker died just as the client reused it.

        The client then fails an assertion, or writes to a closed pipe.
        """
        closed = isinstance(error, OSError) and (
            error.errno in (errno.EPIPE, errno.EBADF) or "is closed" in str(error)
        )
        return self.token is not None and (closed or isinstance(error, AssertionError))

    def release(self) -> None:
        """Give the GPU back, if the client has failed without doing so."""
        release = private_name("spaces.zero.client", "release", "releasing a GPU that the client forgot")
        if self.token is not None and not self.released and release is not None:
            with contextlib.suppress(Exception):  # The platform takes the GPU back when the reservation ends.
                release(self.token, fail=True, allow_404=True)


_request: ContextVar[Request | None] = ContextVar("gpu_dash_request", default=None)


def follow_request(is_wanted: Callable[[], bool]) -> Request:
    """Track the next ZeroGPU request that is made in the current `contextvars` context.

    The request leaves ZeroGPU's queue once `is_wanted()` is false.
    """
    with _hooking:
        _hook_scheduling()
        _hook_api()
        _hook_worker()
    request = Request(is_wanted)
    _request.set(request)
    return request


class _Connection:
    """Wraps the Gradio event whose `alive` the client polls while it waits in ZeroGPU's queue.

    Here `alive` also turns false when our call is stopped, so the client leaves the queue.
    """

    def __init__(self, request: Request, event: Any) -> None:
        self._request, self._event = request, event

    @property
    def alive(self) -> bool:
        return self._request.is_wanted() and getattr(self._event, "alive", True)

    def __getattr__(self, name: str) -> Any:
        return None if self._event is None else getattr(self._event, name)


_hooking = threading.Lock()
_idle_apis: list[Any] = []


def _replace_in_client(**hooks: Callable[..., Any]) -> None:
    """Replace functions of the client.

    For a request that gpu_dash does not track, each hook must call the original with unchanged arguments.
    """
    vars(sys.modules["spaces.zero.client"]).update(hooks)


@functools.cache
def _hook_scheduling() -> None:
    get_event = private_name("spaces.zero.client", "get_event", "leaving ZeroGPU's queue on Stop")
    schedule = private_name("spaces.zero.client", "schedule", "knowing when a reservation begins")
    release = private_name("spaces.zero.client", "release", "releasing a GPU that the client forgot")

    def get_connection(*args: Any, **kwargs: Any) -> Any:
        request, event = _request.get(), get_event(*args, **kwargs)
        return event if request is None else _Connection(request, event)

    def schedule_and_note(*args: Any, **kwargs: Any) -> Any:
        grant = schedule(*args, **kwargs)
        if (request := _request.get()) is not None:
            request.token = getattr(grant, "allowToken", None)
            request.on_grant()
        return grant

    def release_and_note(*args: Any, **kwargs: Any) -> Any:
        if (request := _request.get()) is None:
            return release(*args, **kwargs)
        request.released = True
        result = release(*args, **kwargs)
        if request.api is not None:
            _idle_apis.append(request.api)
            request.api = None
        return result

    if get_event is not None:
        _replace_in_client(get_event=get_connection)
    if schedule is not None:
        _replace_in_client(schedule=schedule_and_note)
    if release is not None:
        _replace_in_client(release=release_and_note)


@functools.cache
def _hook_api() -> None:
    """Make `spaces` reuse its HTTP clients. Creating one takes longer than all the decorator's other work.

    Each request still opens a new connection.
    """
    make_api = private_name("spaces.zero.client", "api_client", "reuse of HTTP clients")
    if make_api is None:
        return
    web_process = os.getpid()

    def reuse_api(*args: Any, **kwargs: Any) -> Any:
        if (request := _request.get()) is not None and not args and not kwargs:
            with optional("reuse of HTTP clients"):
                if os.getpid() != web_process:
                    request.api = workers_api
                elif request.api is None:
                    try:
                        request.api = _idle_apis.pop()
                    except IndexError:
                        request.api = make_api()
                request.api.client.headers["Connection"] = "close"
                request.api.client.cookies.clear()
                return request.api
            request.api = None
        return make_api(*args, **kwargs)

    with optional("reuse of HTTP clients"):
        # Create the workers' HTTP client now. Creating it in a worker could hang on an OpenSSL lock that was
        # held at the fork.
        workers_api = make_api()
        _replace_in_client(api_client=reuse_api)


_reusable_workers: weakref.WeakValueDictionary[int, BaseProcess] = weakref.WeakValueDictionary()


def never_reuse(pid: int) -> None:
    """Keep the client from sending another call to this worker. A killed worker can take seconds to exit."""
    _reusable_workers.pop(pid, None)


def exit_code(pid: float | None) -> int | None:
    """Return how one of the client's workers ended, if it has. The code is negative for a signal."""
    process = _reusable_workers.get(int(pid or 0))
    return None if process is None else process.exitcode


def _is_reusable(pid: int, reference: weakref.ref[BaseProcess]) -> bool:
    """Return whether the client may reuse a worker. This replaces `is_alive` of the worker's process.

    The real `is_alive` is true of a dead process that another thread has just reaped, and the client has such
    a thread for each worker.
    """
    process = _reusable_workers.get(pid)
    if process is None or process is not reference():
        return False
    return BaseProcess.is_alive(process) and psutil.pid_exists(pid)


@functools.cache
def _hook_worker() -> None:
    """Make the client fork one worker at a time, tell each request its worker's pid, and drop dying workers.

    From Python 3.12, `filelock` fails a fork that overlaps another fork, which can happen with two cold
    starts.
    """
    feature = "forking one worker at a time, and the time limit on a worker's start"
    worker = private_name("spaces.zero.wrappers", "Worker", feature)
    if worker is None:
        return
    start, forking = worker.__init__, threading.RLock()

    def start_with_lock(self: Any, *args: Any, **kwargs: Any) -> None:
        with forking:
            start(self, *args, **kwargs)
        if (request := _request.get()) is not None:
            with optional("the time limit on a worker's start"):
                request.on_fork(int(self.process.pid))
            with optional("the check that a reused worker is not dying"):
                process = self.process
                _reusable_workers[process.pid] = process
                process.is_alive = functools.partial(_is_reusable, process.pid, weakref.ref(process))

    with optional(feature):
        worker.__init__ = start_with_lock
