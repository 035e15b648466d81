"""Passes open files from ZeroGPU's workers to the web process, over one socket made before any fork.

The operating system keeps a sent file open until it is received. So the file arrives even if its worker has
exited, unlike with `multiprocessing`, and nothing is left behind if both processes are killed.
"""

from __future__ import annotations

import array
import contextlib
import os
import socket
import threading

_PER_MESSAGE = 250
"""Linux allows at most 253 files in one message."""
_MAX_KEY_BYTES = 256

_sockets: list[socket.socket] = []
_arrived: dict[str, list[int]] = {}
_lock = threading.Lock()


def connect() -> None:
    """Create the socket pair, if this process does not have it yet. Call this before forking."""
    with _lock, contextlib.suppress(OSError):
        if not _sockets:
            _sockets.extend(socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM))
            for end in _sockets:
                end.setblocking(False)


def is_spare(descriptor: int) -> bool:
    """Return whether the process has enough free file descriptors to keep this descriptor open.

    Descriptors are numbered lowest first, so a high number means that many are in use. Three quarters of the
    limit are left for the app's own files and sockets.
    """
    return descriptor < os.sysconf("SC_OPEN_MAX") // 4


def send(key: str, files: list[int]) -> None:
    """In a worker, send files under a key that begins with the call's id. A full socket raises OSError."""
    if files and not _sockets:
        raise OSError("There is no socket to the web process.")
    for start in range(0, len(files), _PER_MESSAGE):
        socket.send_fds(_sockets[1], [key.encode()], files[start : start + _PER_MESSAGE])


def take(key: str, count: int) -> list[int]:
    """Return the files that were sent under this key, for the caller to close."""
    with _lock:
        while len(_arrived.get(key, ())) < count:
            if not _read_one():
                raise OSError(
                    "A tensor's shared memory did not arrive. The app may have too many open files."
                )
        return _arrived.pop(key)


def discard(call_id: str) -> None:
    """Close the files that a call has sent and that nothing has taken."""
    with _lock:
        while _read_one():
            pass
        for key in [key for key in _arrived if key.startswith(call_id)]:
            for descriptor in _arrived.pop(key):
                os.close(descriptor)


def _read_one() -> bool:
    if not _sockets:
        return False
    files = array.array("i")
    room = socket.CMSG_SPACE(_PER_MESSAGE * files.itemsize)
    try:
        key, parts, _, _ = _sockets[0].recvmsg(_MAX_KEY_BYTES, room, socket.MSG_CMSG_CLOEXEC)
    except OSError:
        return False
    for _, _, data in parts:
        files.frombytes(data)
    _arrived.setdefault(key.decode(), []).extend(files)
    return True


def reset_after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    while _arrived:
        for descriptor in _arrived.popitem()[1]:
            os.close(descriptor)
