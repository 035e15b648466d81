"""What a fork hands a worker and it must not use: the parent's buffers, connections and pipes."""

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
from contextvars import ContextVar
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import psutil

_PIPES_EVERY_S = 0.1

_streams: dict[int, tuple[object, object]] = {}


def release_parent_resources() -> None:
    _reopen_streams()
    with contextlib.suppress(OSError, ValueError):
        for descriptor in _connections():
            _drop(descriptor)
    with contextlib.suppress(OSError, psutil.Error):
        if pipes := _pipes_to_programs():
            threading.Thread(target=_follow_parent, args=(pipes,), name="gpu-dash-pipes", daemon=True).start()


def _drop(descriptor: int) -> None:
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), descriptor, inheritable=False)  # Its number stays taken.


def _reopen_streams() -> None:
    """A stream's buffer has a lock, which a thread that the fork left behind may hold for ever."""
    sys.stdout, sys.stderr = _reopened(sys.stdout), _reopened(sys.stderr)
    for reference in list(getattr(logging, "_handlerList", ())):
        if isinstance(handler := reference(), logging.StreamHandler) and "stream" in vars(handler):
            handler.stream = _reopened(handler.stream)


def _reopened(stream: Any) -> Any:
    if isinstance(stream, io.TextIOWrapper) and id(stream) not in _streams:
        with contextlib.suppress(OSError, ValueError):
            file = io.FileIO(stream.fileno(), "w", closefd=False)
            fresh = io.TextIOWrapper(
                io.BufferedWriter(file), stream.encoding, stream.errors, line_buffering=True
            )
            # The old one is kept, as collecting it would write the parent's pending text a second time.
            _streams[id(stream)] = stream, fresh
    return _streams.get(id(stream), (None, stream))[1]


class _Socket(NamedTuple):
    descriptor: int
    port: int
    peer_port: int | None
    listens: bool


def _connections() -> list[int]:
    """A copy keeps open what the parent has closed: the app's port, a visitor, a place in ZeroGPU's queue."""
    sockets = list(_network_sockets())
    served = {found.port for found in sockets if found.listens}
    scheduler = urlsplit(os.environ.get("SPACES_ZERO_DEVICE_API_URL", ""))
    scheduler_port = scheduler.port or {"http": 80, "https": 443}.get(scheduler.scheme, -1)
    return [
        found.descriptor for found in sockets if found.port in served or found.peer_port == scheduler_port
    ]


def _pipes_to_programs() -> dict[int, str]:
    inputs = {_pipe(program.pid, 0) for program in psutil.Process(os.getppid()).children()}
    inputs -= {None, _pipe(os.getpid(), 0)}
    descriptors = map(int, os.listdir("/dev/fd")) if inputs else ()
    pipes = {number: _pipe(os.getpid(), number) for number in descriptors if number > 2}
    return {number: pipe for number, pipe in pipes.items() if pipe is not None and pipe in inputs}


def _follow_parent(pipes: dict[int, str]) -> None:
    """Close each pipe when the parent does, or a program such as ffmpeg would never see its input end."""
    parent = os.getppid()
    while pipes:
        time.sleep(_PIPES_EVERY_S)
        for number, pipe in list(pipes.items()):
            if _pipe(parent, number) != pipe and _pipe(os.getpid(), number) == pipes.pop(number):
                _drop(number)


def _pipe(pid: int, descriptor: int) -> str | None:
    with contextlib.suppress(OSError):
        if (name := os.readlink(f"/proc/{pid}/fd/{descriptor}")).startswith("pipe:"):
            return name
    return None


def _network_sockets() -> Iterator[_Socket]:
    # With a default timeout, wrapping a descriptor would change the blocking mode that the parent shares.
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)
    try:
        for descriptor in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):
                if descriptor > 2 and stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                    with socket.socket(fileno=os.dup(descriptor)) as copy:
                        if copy.family in (socket.AF_INET, socket.AF_INET6):
                            yield _describe(descriptor, copy)
    finally:
        socket.setdefaulttimeout(timeout)


def _describe(descriptor: int, copy: socket.socket) -> _Socket:
    listens = bool(copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
    return _Socket(descriptor, copy.getsockname()[1], None if listens else copy.getpeername()[1], listens)


_LIMIT = 2**31

_for_next_fork: ContextVar[dict[str, int] | None] = ContextVar("gpu_dash_seeds", default=None)
_inherited: dict[str, int] = {}


def request_seeds() -> None:
    """Draw seeds if this context forks a worker. ZeroGPU decides whether it does."""
    _for_next_fork.set({})


def apply_seeds() -> None:
    """Seed the generators of this new worker. torch's seed covers the CPU and every GPU."""
    if "numpy" in _inherited:
        sys.modules["numpy.random"].seed(_inherited["numpy"])
    if "torch" in _inherited:
        sys.modules["torch"].manual_seed(_inherited["torch"])


def draw_seeds() -> None:
    if (seeds := _for_next_fork.get()) is not None:
        # The library may be absent, or another thread may be importing it.
        with contextlib.suppress(KeyError, AttributeError):
            seeds["numpy"] = int(sys.modules["numpy.random"].randint(_LIMIT))
        with contextlib.suppress(KeyError, AttributeError):
            seeds["torch"] = int(sys.modules["torch"].randint(_LIMIT, (), device="cpu"))


def inherit_seeds() -> None:
    global _inherited
    _inherited = _for_next_fork.get() or {}
    _for_next_fork.set(None)
