"""The part of a call that runs inside a forked worker. It touches no lock, log or file of the parent's."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from typing import NamedTuple

from .. import failures
from ..context import set_worker_context
from ..functions import Function
from ..status import Terms
from . import board, parcels
from .guard import Guard
from .parcels import Parcel

_forked_at: list[float] = []


def _note_fork() -> None:
    _forked_at[:] = [time.monotonic()]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


class Order(NamedTuple):
    """One call, as it is sent to a worker."""

    call_id: str
    slot: int
    terms: Terms
    arguments: Parcel
    duration_s: int | None


class Retire(Exception):
    """The worker must not serve another call. Why is on the board."""


def serve(function: Function, order: Order) -> Iterator[Parcel]:
    """Yield the call's result, or each item of its stream. Raises the function's own error, or Retire."""
    status = board.shared().attach(order.slot)
    status.forked_at = _forked_at.pop() if _forked_at else None
    status.pid = os.getpid()
    try:
        try:
            args, kwargs = parcels.unpack(order.arguments)
        except Exception as error:
            status.fail(failures.unpicklable(order.terms.name, "An argument", error), time.monotonic())
            raise Retire from None
        guard = Guard(order.terms, status)
        set_worker_context(guard.context)
        for item in guard.run(function.bind(args, kwargs, guard.context), function.streams):
            yield from _packed(item, order, status)
        # An interrupt does not reach helper threads, and may have left any state half changed.
        if guard.interrupter.sent:
            raise Retire
        if (own_error := guard.take_error()) is not None:
            raise own_error
        failure = status.failure()
        if not function.streams and (failure is None or failure.toast is None):
            yield from _packed(guard.value, order, status)
    finally:
        status.detach()


def _packed(value: object, order: Order, status: board.SharedStatus) -> Iterator[Parcel]:
    try:
        data = parcels.dumps(value)
    except Exception as error:
        what = f"The result ({type(value).__name__})"
        status.fail(failures.unpicklable(order.terms.name, what, error), time.monotonic())
    else:
        yield parcels.pack(data, order.call_id)
