"""Buffers events for the history thread, and records this process's run and the deploy that it belongs to."""

from __future__ import annotations

import contextlib
import json
import threading
import time
from collections import deque

from ...core.records import CallRecord
from ..database import Database
from . import table
from .table import Event

_HEARTBEAT_S = 300
"""How often a run's end is moved forward. A process that is killed loses at most this much of its run."""
_FINGERPRINT_WAIT_S = 5
_BUFFER_SIZE = 1000
_MAX_EARLY_CALLS = 20_000


class EventRecorder:
    """`add` and `stamp` take no lock, so they are safe to call from anywhere."""

    def __init__(self) -> None:
        self.run: Event | None = None
        """This process's run, once its fingerprint is known."""
        self._fingerprint: Event | None = None
        self._unwritten: deque[Event] = deque(maxlen=_BUFFER_SIZE)
        self._early_calls: deque[CallRecord] = deque(maxlen=_MAX_EARLY_CALLS)
        self._known = threading.Event()
        self._wait_until = 0.0

    @property
    def deploy(self) -> str | None:
        return None if self.run is None else self.run.key

    def expect_deploy(self) -> None:
        """Note that a fingerprint is being taken, so that `wait_for_deploy` waits for it."""
        self._wait_until = time.monotonic() + _FINGERPRINT_WAIT_S

    def set_deploy(self, deploy: str, facts: dict[str, str], started_at: float) -> None:
        self._fingerprint = Event(table.FINGERPRINT, deploy, 0, started_at, json.dumps(facts))
        self.run = Event(table.RUN, deploy, started_at, started_at)
        self.record_run()
        self._stamp_early_calls()
        self._known.set()

    def wait_for_deploy(self) -> None:
        """Wait until the calls have their deploy. A driver that hangs ends the wait after a few seconds."""
        self._known.wait(max(0, self._wait_until - time.monotonic()))

    def stamp(self, record: CallRecord) -> None:
        """Set a record's deploy, now or as soon as it is known. No call waits for the fingerprint."""
        if (run := self.run) is not None:
            vars(record)["deploy"] = run.key
        else:
            self._early_calls.append(record)
            self._stamp_early_calls()  # The deploy may have become known just now.

    def _stamp_early_calls(self) -> None:
        with contextlib.suppress(IndexError):
            while self.run is not None:
                vars(self._early_calls.popleft())["deploy"] = self.run.key

    def record_run(self) -> None:
        """Store that the app has run until now. The fingerprint goes along, in case the store is new."""
        if self.run is not None and self._fingerprint is not None:
            self.run = self.run._replace(until=max(self.run.until, time.time()))
            self._unwritten.extend([self.run, self._fingerprint])

    def record_run_if_due(self) -> None:
        if self.run is not None and time.time() >= self.run.until + _HEARTBEAT_S:
            self.record_run()

    def add(self, event: Event) -> None:
        self._unwritten.append(event)

    @property
    def has_unwritten(self) -> bool:
        return bool(self._unwritten)

    def write(self, database: Database) -> None:
        """Store the waiting events. If that raises, they keep waiting."""
        events = [self._unwritten.popleft() for _ in range(len(self._unwritten))]
        try:
            table.add(database, events)
        except Exception:
            self._unwritten.extendleft(reversed(events))
            raise
