"""The main loop of an `isolate=True` worker: receive a request, run it, and send back the result."""

from __future__ import annotations

import contextlib
import pickle
import sys
from contextvars import Context
from typing import Any

import psutil

from ...compat import gradio_internals
from ...core.call_state import CallSpec
from ...core.signature import UserFunction
from ...limits import descendants, torch_state
from . import child, serialization
from .channel import Channel
from .child import WorkerRequest

ITEM, EVENT, RESULT, END, ERROR, LAST_END, LAST_ERROR, RETIRE = range(8)
"""The kinds of message that a worker sends to its parent. Their order matters.

RESULT and every later kind end the call. LAST_END and every later kind also end the worker.
"""


def dump_request(request: WorkerRequest, modes: torch_state.Modes | None) -> bytes:
    """Serialize a request as plain tuples. Pickling their classes by name makes a short call slower."""
    plain = request.call_id, request.slot, tuple(request.spec), request.arguments, modes and tuple(modes)
    return pickle.dumps(plain)


def _load_request(message: bytes) -> tuple[WorkerRequest, torch_state.Modes | None]:
    call_id, slot, spec, arguments, modes = pickle.loads(message)
    return WorkerRequest(call_id, slot, CallSpec(*spec), arguments, None), modes and torch_state.Modes(*modes)


def serve(function: UserFunction, channel: Channel) -> None:
    while True:
        Context().run(_serve_one, function, channel, *_load_request(channel.receive()[1]))


def _serve_one(
    function: UserFunction, channel: Channel, request: WorkerRequest, modes: torch_state.Modes | None
) -> None:
    over = False

    def relay(*event: Any) -> None:
        if not over:  # A helper thread may outlive its call.
            channel.send(EVENT, serialization.dumps(event))

    gradio_internals.relay_to(relay)
    kind, body = END, b""
    try:
        with torch_state.enter_modes(modes):
            for data in child.serve(function, request, isolated=True):
                if function.streams:
                    channel.send(ITEM, data)
                else:
                    kind, body = RESULT, data
    except child.CudaBroken:
        if kind == RESULT:
            channel.send(ITEM, body)
        kind, body = LAST_END, b""
    except child.RetireWorker:
        kind = RETIRE
    except child.FunctionRaised as raised:
        kind = (
            LAST_ERROR if raised.broke_cuda or child.helpers_still_running(raised.earlier_threads) else ERROR
        )
        body = serialization.dumps_error(raised.error)
    over = True
    _flush()
    if kind >= LAST_END:
        descendants.kill_descendants(psutil.Process())
    channel.send(kind, body)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
