"""Forks a worker, and reaps it (collects its exit status) when it ends.

The worker exits when it has been idle too long, or when its parent dies.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from . import signalling
from .channel import Channel

IDLE_S = 60.0
_SAFE_MARGIN_S = 5.0
"""Extra seconds that an idle worker lives after `IDLE_S`, so that it never ends just as it gets a call."""

_parent_sockets: set[socket.socket] = set()
_forking = threading.Lock()


class Fork:
    """A forked worker process, as its parent sees it.

    `serve` runs in the child on a new thread, because OpenMP can hang on the thread that forked if that
    thread used OpenMP in the parent.
    """

    def __init__(self, serve: Callable[[Channel], object]) -> None:
        self.idle_since = time.monotonic()
        self._parent = os.getpid()
        self._status: int | None = None
        self._may_signal = True
        # A finalizer can call `kill` on a thread that already holds this lock, so the lock is reentrant.
        self._signalling = threading.RLock()
        # Without the lock, a worker forked at the same time would inherit these sockets, and keep them open.
        with _forking:
            parent_end, child_end = socket.socketpair()
            lifeline, child_lifeline = socket.socketpair()
            _parent_sockets.update((parent_end, lifeline))
            with child_end, child_lifeline:
                try:
                    self.pid = os.fork()
                except OSError:
                    _close(parent_end, lifeline)
                    raise
                if self.pid == 0:
                    _run_child(serve, Channel(child_end), child_lifeline)
        self._channel, self._lifeline = Channel(parent_end), lifeline
        self._reaper = threading.Thread(target=self._reap, name="gpu-dash-reaper", daemon=True)
        self._reaper.start()

    def send(self, message: bytes) -> None:
        self._channel.send(0, message)

    def receive(self) -> tuple[int, bytes]:
        return self._channel.receive()

    def is_usable(self) -> bool:
        fresh = time.monotonic() - self.idle_since < IDLE_S
        return fresh and self._may_signal and self._parent == os.getpid()

    def kill(self) -> None:
        """Kill the worker and the subprocesses that it started, unless it has been reaped."""
        if self._parent != os.getpid():
            return
        with self._signalling, contextlib.suppress(ChildProcessError):
            if self._may_signal:
                signalling.has_exited(self.pid)  # It raises if the app has reaped the worker itself.
                signalling.signal_group(self.pid, signal.SIGKILL)
                # A new worker may not have its own process group yet.
                if not signalling.has_exited(self.pid):
                    signalling.signal_process(self.pid, signal.SIGKILL)

    def kill_and_wait(self) -> int:
        """Kill the worker and wait for it. Return its exit code, which is negative for a signal."""
        self.kill()
        self._reaper.join()
        return self._status or 0

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            signalling.wait_for_exit(self.pid)
        with self._signalling:
            self.kill()
            self._may_signal = False
        try:
            self._status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        except ChildProcessError:  # The app reaps all its children itself.
            self._status = 0
        with self._channel.closing():
            _close(self._channel.socket, self._lifeline)


def _close(*ends: socket.socket) -> None:
    for end in ends:
        end.close()
        _parent_sockets.discard(end)


def _run_child(serve: Callable[[Channel], object], channel: Channel, lifeline: socket.socket) -> NoReturn:
    """Run the worker, and exit when it is idle or when the parent's end of `lifeline` closes."""
    try:
        # Start a new session, so that Ctrl-C reaches only the parent. A new process group is not enough, as
        # the terminal could suspend that group.
        os.setsid()
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        _die_with_parent(lifeline)
        threading.Thread(target=_serve, args=(serve, channel), name="gpu-dash-worker").start()
        poller = select.poll()
        poller.register(lifeline, select.POLLIN)
        while not poller.poll(1000 * _SAFE_MARGIN_S) and channel.waited_s() < IDLE_S + _SAFE_MARGIN_S:
            pass
        signalling.signal_group(os.getpid(), signal.SIGKILL)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _serve(serve: Callable[[Channel], object], channel: Channel) -> NoReturn:
    try:
        serve(channel)
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _die_with_parent(lifeline: socket.socket) -> None:
    """Make Linux kill this process group when the parent's end of `lifeline` closes.

    This works even while C code holds the GIL. PR_SET_PDEATHSIG is no use here, because it fires when the
    thread that forked ends, even if the parent process is still running.
    """
    if sys.platform == "linux":
        import fcntl

        # Some sandboxes do not support this. The worker's main thread also watches `lifeline`.
        with contextlib.suppress(OSError):
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)


def reset_after_fork() -> None:
    global _forking
    _forking = threading.Lock()
    _close(*_parent_sockets)
