"""Makes a newly forked worker release its parent's resources.

A fork copies the parent's output buffers, network connections and pipes, which the worker must not use or
keep open.
"""

from __future__ import annotations

import contextlib
import io
import logging
import os
import socket
import stat
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import psutil

_PIPE_POLL_S = 0.1

_reopened_streams: dict[int, tuple[object, object]] = {}


def release_parent_resources() -> None:
    """In a new worker, stop using the parent's output buffers, connections and pipes."""
    _reopen_streams()
    with contextlib.suppress(OSError, ValueError):
        for descriptor in _sockets_to_close():
            _redirect_to_devnull(descriptor)
    with contextlib.suppress(OSError, psutil.Error):
        if pipes := _pipes_to_subprocesses():
            threading.Thread(
                target=_close_pipes_with_parent, args=(pipes,), name="gpu-dash-pipes", daemon=True
            ).start()


def _redirect_to_devnull(descriptor: int) -> None:
    with open(os.devnull) as nothing:
        # Unlike `close`, this keeps the descriptor's number from being reused.
        os.dup2(nothing.fileno(), descriptor, inheritable=False)


def _reopen_streams() -> None:
    """Give stdout, stderr and the log handlers new buffers.

    Each buffer has a lock. If another thread held that lock at the fork, nothing in the worker would ever
    release it.
    """
    sys.stdout, sys.stderr = _reopened(sys.stdout), _reopened(sys.stderr)
    for reference in list(getattr(logging, "_handlerList", ())):
        if isinstance(handler := reference(), logging.StreamHandler) and "stream" in vars(handler):
            handler.stream = _reopened(handler.stream)


def _reopened(stream: Any) -> Any:
    if isinstance(stream, io.TextIOWrapper) and id(stream) not in _reopened_streams:
        with contextlib.suppress(OSError, ValueError):
            file = io.FileIO(stream.fileno(), "w", closefd=False)
            fresh = io.TextIOWrapper(
                io.BufferedWriter(file), stream.encoding, stream.errors, line_buffering=True
            )
            # Keep the old stream too: garbage-collecting it would write the parent's pending text a second
            # time.
            _reopened_streams[id(stream)] = stream, fresh
    return _reopened_streams.get(id(stream), (None, stream))[1]


class _Socket(NamedTuple):
    descriptor: int
    port: int
    peer_port: int | None
    listens: bool


def _sockets_to_close() -> list[int]:
    """Return the app's listening sockets, and its connections to visitors and to ZeroGPU's scheduler.

    The worker must close them. Its copy would keep such a socket open after the parent has closed it.
    """
    sockets = list(_network_sockets())
    served = {found.port for found in sockets if found.listens}
    scheduler = urlsplit(os.environ.get("SPACES_ZERO_DEVICE_API_URL", ""))
    scheduler_port = scheduler.port or {"http": 80, "https": 443}.get(scheduler.scheme, -1)
    return [
        found.descriptor for found in sockets if found.port in served or found.peer_port == scheduler_port
    ]


def _pipes_to_subprocesses() -> dict[int, str]:
    """Return the inherited pipes that lead to the stdin of the parent's subprocesses, by descriptor."""
    inputs = {_pipe_name(process.pid, 0) for process in psutil.Process(os.getppid()).children()}
    inputs -= {None, _pipe_name(os.getpid(), 0)}
    descriptors = map(int, os.listdir("/dev/fd")) if inputs else ()
    pipes = {number: _pipe_name(os.getpid(), number) for number in descriptors if number > 2}
    return {number: pipe for number, pipe in pipes.items() if pipe is not None and pipe in inputs}


def _close_pipes_with_parent(pipes: dict[int, str]) -> None:
    """Close each pipe when the parent does, or a program such as ffmpeg would never see its input end."""
    parent = os.getppid()
    while pipes:
        time.sleep(_PIPE_POLL_S)
        for number, pipe in list(pipes.items()):
            if _pipe_name(parent, number) != pipe and _pipe_name(os.getpid(), number) == pipes.pop(number):
                _redirect_to_devnull(number)


def _pipe_name(pid: int, descriptor: int) -> str | None:
    with contextlib.suppress(OSError):
        if (name := os.readlink(f"/proc/{pid}/fd/{descriptor}")).startswith("pipe:"):
            return name
    return None


def _network_sockets() -> Iterator[_Socket]:
    # If a default timeout is set, creating a `socket` object changes the descriptor's blocking mode. The
    # parent shares that mode, so it must not change.
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)
    try:
        for descriptor in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):
                if descriptor > 2 and stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                    with socket.socket(fileno=os.dup(descriptor)) as copy:
                        if copy.family in (socket.AF_INET, socket.AF_INET6):
                            yield _describe_socket(descriptor, copy)
    finally:
        socket.setdefaulttimeout(timeout)


def _describe_socket(descriptor: int, copy: socket.socket) -> _Socket:
    listens = bool(copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
    return _Socket(descriptor, copy.getsockname()[1], None if listens else copy.getpeername()[1], listens)
