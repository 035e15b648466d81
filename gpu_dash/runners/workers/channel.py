"""Sends messages between a worker and its parent. If the sender dies, the reader gets EOFError."""

from __future__ import annotations

import contextlib
import socket
import struct
import threading
import time
from collections.abc import Iterator

_HEADER = struct.Struct("=BQ")
_SHORT = 4096


class Channel:
    def __init__(self, end: socket.socket) -> None:
        end.settimeout(None)
        self.socket = end
        self._sending = threading.RLock()
        self._receiving = threading.Lock()
        self._buffer = b""
        self._waiting_since: float | None = None

    def send(self, kind: int, body: bytes = b"") -> None:
        header = _HEADER.pack(kind, len(body))
        with self._sending:
            # `map` runs no Python code between the pieces, so an interrupt cannot leave half a message.
            list(map(self.socket.sendall, (header + body,) if len(body) < _SHORT else (header, body)))

    def receive(self) -> tuple[int, bytes]:
        with self._receiving:
            self._waiting_since = time.monotonic()
            self._fill(_HEADER.size)
            self._waiting_since = None
            kind, length = _HEADER.unpack_from(self._buffer)
            self._fill(end := _HEADER.size + length)
            body, self._buffer = self._buffer[_HEADER.size : end], self._buffer[end:]
            return kind, body

    def waited_s(self) -> float:
        """Return how long the reader has been waiting for a message."""
        since = self._waiting_since
        return 0 if since is None else time.monotonic() - since

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        """Wake any reader or writer and wait for it to return, so the `with` body can close the socket."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        with self._sending, self._receiving:
            with contextlib.suppress(OSError):  # What was sent before the shutdown can still be read.
                while piece := self.socket.recv(_SHORT):
                    self._buffer += piece
            yield

    def _fill(self, length: int) -> None:
        while (missing := length - len(self._buffer)) > 0:
            piece = (
                self.socket.recv(missing, socket.MSG_WAITALL)
                if missing > _SHORT
                else self.socket.recv(_SHORT)
            )
            if not piece:
                raise EOFError
            self._buffer += piece
