"""Running a call on ZeroGPU, through the real `spaces.GPU`: one request a call, and no retry."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import copy_context
from functools import partial

from .. import _spaces, failures
from ..calls import Call, Ending
from ..failures import Failure
from ..functions import Args, Function, Kwargs
from . import board, worker
from .parcels import Parcel
from .remote import RemoteCall
from .worker import Order

_GRANT_TO_WORKER_S = 1.0
"""A reservation starts at the grant, which we cannot see. This is the most that a worker lags it."""


class ZeroGPURunner:
    def __init__(self, function: Function, size: str | None) -> None:
        board.shared()
        self._function = function
        self._size = size

        def stream(order: Order) -> Iterator[Parcel]:
            yield from _serve(function, order)

        def call(order: Order) -> list[Parcel]:
            return list(_serve(function, order))

        self._on_gpu = _spaces.gpu(stream if function.streams else call, _duration_of, size)

    def prepare(self, call: Call, args: Args, kwargs: Kwargs, duration_s: int | None) -> Callable[[], Ending]:
        remote = RemoteCall(self._function, call, args, kwargs)
        call.size = self._size or _spaces.default_size()

        def send(order: Order) -> Iterator[Parcel]:
            call.requested_s = _spaces.requested_seconds(duration_s, self._size)
            sent: Iterable[Parcel] = self._on_gpu(order)
            return iter(sent)

        def run() -> Ending:
            return remote.run(send, partial(_explain, call, time.monotonic()), duration_s)

        return partial(copy_context().run, run)


def _duration_of(order: Order) -> int | None:
    return order.duration_s


def _serve(function: Function, order: Order) -> Iterator[Parcel]:
    try:
        yield from worker.serve(function, order)
    except worker.Retire:
        raise _spaces.quiet_error() from None
    except BaseException as error:
        raise _spaces.sendable(error)  # noqa: B904 - most often the same error.


def _explain(call: Call, asked_at: float, error: Exception, report: Failure | None) -> Ending:
    if report is not None:
        return Ending(report, error=error)
    outcome = _spaces.outcome_of(error)
    failure = failures.raised(error, outcome)._replace(traceback=None)
    if outcome == "worker_died":
        status, name = call.status, call.terms.name
        granted_at = max(asked_at, (status.forked_at or status.started_at or 0) - _GRANT_TO_WORKER_S)
        if call.requested_s is not None and time.monotonic() - granted_at >= call.requested_s:
            why = f"{name} outlasted its {call.requested_s} s reservation. Raise it with duration=…."
            failure = failure._replace(outcome="reservation_exceeded", message=why)
        else:
            why = f"The worker of {name} died. It crashed, or was killed for the RAM that it used."
            failure = failure._replace(message=why)
    return Ending(failure, error=error)
