"""The parent's side of a call that runs in a worker: sending it, watching it, and killing it if need be."""

from __future__ import annotations

import contextlib
import math
import os
import pickle
import time
from collections.abc import Callable, Iterator

import psutil

from .. import failures
from ..calls import Call, Ending
from ..failures import Failure
from ..functions import Args, Function, Kwargs
from . import board, parcels, watchdog
from .base import Refused
from .guard import CLOSE_GRACE_S
from .parcels import Parcel
from .worker import Order

KILL_AFTER_S = 0.5


class RemoteCall:
    def __init__(self, function: Function, call: Call, args: Args, kwargs: Kwargs) -> None:
        self._function = function
        self._call = call
        self._arguments = function.name_arguments(args, kwargs)
        self._killed = False
        try:
            self._pickled = parcels.dumps((args, kwargs))
        except Exception as error:
            raise Refused(self._blame_argument() or self._unpicklable("An argument", error)) from None

    def run(
        self,
        send: Callable[[Order], Iterator[Parcel]],
        explain: Callable[[Exception, Failure | None], Ending],
        duration_s: int | None = None,
    ) -> Ending:
        """`send` gets the order to a worker. `explain` is given what it raised, and the worker's report."""
        call = self._call
        status = board.shared().take()
        if status is None:
            return Ending(failures.busy(f"{call.terms.name} was refused: {board.SLOTS} calls are running."))
        call.status, call.in_worker = status, True
        watchdog.watch(self._check)
        ending = Ending()
        try:
            if not call.settled:  # A cancel before this point did not reach the board.
                arguments = parcels.pack(self._pickled, call.id)
                ending = self._receive(send(Order(call.id, status.slot, call.terms, arguments, duration_s)))
        except Exception as error:
            report = self._report()
            ending = Ending(report) if report and report.toast else explain(error, report)
            self._kill()  # A worker that raised is never used again, but its helper threads may run on.
            parcels.sweep(call.id)
        finally:
            watchdog.unwatch(self._check)
            board.shared().give_back(status)
        return ending

    def _receive(self, sent: Iterator[Parcel]) -> Ending:
        call, value = self._call, None
        for parcel in sent:
            if call.settled:
                parcels.discard(parcel)
                continue
            try:
                value = parcels.unpack(parcel)
            except Exception as error:
                call.fail(self._unpicklable("The result", error))
                call.status.cancelled_at = time.monotonic()
                continue
            if self._function.streams:
                call.emit(value)
        return Ending(self._report(), None if self._function.streams else value)

    def _report(self) -> Failure | None:
        status = self._call.status
        failure = status.failure()
        if failure is not None and failure.outcome == "unpicklable" and status.started_at is None:
            return self._blame_argument() or failure
        return failure

    def _check(self, now: float) -> None:
        """The worker's own watchdog cannot run while C code holds the GIL, so the last word is here."""
        call, status, terms = self._call, self._call.status, self._call.terms
        if self._killed or status.started_at is None or status.ended_at is not None:
            return
        grace_s = CLOSE_GRACE_S if self._function.streams else 0
        stopped_at = min(
            status.started_at + terms.time_limit,
            status.failed_at or math.inf,
            (status.cancelled_at or math.inf) + grace_s,
        )
        if now >= stopped_at + KILL_AFTER_S:
            call.fail(
                status.failure() or failures.time_limit(terms.name, terms.time_limit, terms.time_advice)
            )
            self._kill()

    def _kill(self) -> None:
        pid, self._killed = self._call.status.pid, True
        with contextlib.suppress(psutil.Error):
            if pid is not None and (process := psutil.Process(int(pid))).ppid() == os.getpid():
                process.kill()

    def _blame_argument(self) -> Failure | None:
        for name, value in self._arguments.items():
            try:
                pickle.loads(parcels.dumps(value))
            except Exception as error:
                return self._unpicklable(f"Argument {name} ({type(value).__name__})", error)
        return None

    def _unpicklable(self, what: str, error: Exception) -> Failure:
        return failures.unpicklable(self._call.terms.name, what, error)
