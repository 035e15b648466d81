"""The loop of an `isolate=True` worker: take an order, run it, and send back what came of it."""

from __future__ import annotations

import pickle
import sys
from contextvars import Context
from typing import Any

import psutil

from .. import _gradio
from ..functions import Function
from ..status import Terms
from . import descendants, parcels, torch_modes, worker
from .channel import Channel
from .worker import Order

ITEM, EVENT, RESULT, END, ERROR, LAST_END, LAST_ERROR, RETIRE = range(8)
"""The kinds of message. A call ends with any from RESULT on, and its worker with any from LAST_END on."""


def write_order(order: Order, modes: torch_modes.Modes | None) -> bytes:
    """As plain tuples, since pickling a class by name costs more than all the rest."""
    return pickle.dumps(
        (order.call_id, order.slot, tuple(order.terms), order.arguments, modes and tuple(modes))
    )


def _read_order(message: bytes) -> tuple[Order, torch_modes.Modes | None]:
    call_id, slot, terms, arguments, modes = pickle.loads(message)
    return Order(call_id, slot, Terms(*terms), arguments, None), modes and torch_modes.Modes(*modes)


def serve(function: Function, channel: Channel) -> None:
    while True:
        Context().run(_serve_one, function, channel, *_read_order(channel.receive()[1]))


def _serve_one(function: Function, channel: Channel, order: Order, modes: torch_modes.Modes | None) -> None:
    over = False

    def relay(*event: Any) -> None:
        if not over:  # A helper thread may outlive its call.
            channel.send(EVENT, parcels.dumps(event))

    _gradio.relay_to(relay)
    kind, body = END, b""
    try:
        with torch_modes.enter(modes):
            for data in worker.serve(function, order, isolated=True):
                if function.streams:
                    channel.send(ITEM, data)
                else:
                    kind, body = RESULT, data
    except worker.Broken:
        if kind == RESULT:
            channel.send(ITEM, body)
        kind, body = LAST_END, b""
    except worker.Retire:
        kind = RETIRE
    except worker.Raised as raised:
        kind = LAST_ERROR if raised.broke_cuda or worker.helpers_run_on(raised.earlier_threads) else ERROR
        body = parcels.dumps_error(raised.error)
    over = True
    _flush()
    if kind >= LAST_END:
        descendants.kill_below(psutil.Process())
    channel.send(kind, body)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:  # noqa: SIM105 - this is on every call's path.
            stream.flush()
        except (AttributeError, OSError, ValueError):
            pass
