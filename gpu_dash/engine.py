"""What stands behind a manager: its devices, its dispatcher and its history, each set up on first use."""

from __future__ import annotations

import atexit
import math
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import TypeVar

from . import _gradio, _spaces, environment, sigterm
from .calls import Call
from .devices import host, inventory
from .devices.base import Reading
from .dispatcher import Dispatcher
from .durations.learner import Learner
from .durations.learning import Learning
from .history import History, Sample
from .insights import advice, health
from .runners import container
from .settings import Settings
from .status import Plan, Terms

_DEFAULT_SLOTS = 3
_EXIT_WAIT_S = 1.0
_SAVE_WAIT_S = 4.0
_MOST_DECLARED = 200


T = TypeVar("T")

_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


class Engine:
    def __init__(self, settings: Settings, enable_gpu: bool) -> None:
        self.settings = settings
        self.on_zerogpu = enable_gpu and environment.is_zerogpu()
        self.max_concurrent = settings.max_concurrent or (None if self.on_zerogpu else _DEFAULT_SLOTS)
        if settings.disable:
            self.max_concurrent = None
        self._enable_gpu = enable_gpu
        self.declared: dict[str, Terms] = {}
        """The limits of each decorated function, by name."""
        self._plans: dict[str, Callable[[], Plan | None]] = {}
        self.queue_size: int | None = None
        self._reset()
        _engines.add(self)
        if settings.archive_dir is not None and not settings.disable:
            sigterm.precede(_on_sigterm)

    def _reset(self) -> None:
        self._setting_up = threading.Lock()
        self._dispatcher: Dispatcher | None = None
        self._gpus: tuple[str, ...] = ()
        self._counting = threading.Lock()
        self.total_requests = 0
        self._card = ""
        self._unannounced = threading.Lock()
        self.learning = Learning()
        self.history = History(self.settings, _weakly(self.samples), self.learning.catch_up)

    @property
    def dispatcher(self) -> Dispatcher:
        if self._dispatcher is None:
            with self._setting_up:
                if self._dispatcher is None:
                    readings = self._read_devices([])
                    self._gpus = tuple(r.device for r in readings if r.device != "cpu")
                    self._card = _spaces.card() if self.on_zerogpu else readings[0].name
                    slots = self.max_concurrent or math.inf, self.max_concurrent or _DEFAULT_SLOTS
                    self._dispatcher = Dispatcher(readings, *slots, self.settings.max_waiting)
                    if not self.settings.disable:
                        container.include(self._dispatcher)
        return self._dispatcher

    @property
    def gpus(self) -> tuple[str, ...]:
        return self._gpus if self.dispatcher else ()

    @property
    def default_device(self) -> str:
        return self.gpus[0] if self.gpus else "cpu"

    @property
    def card(self) -> str:
        """The model of the default device."""
        return self._card if self.dispatcher else ""

    def declare(self, terms: Terms, plan: Callable[[], Plan]) -> None:
        if len(self.declared) < _MOST_DECLARED or terms.name in self.declared:
            self.declared[terms.name], self._plans[terms.name] = terms, _weakly(plan)

    def app(self) -> advice.App:
        """What this process knows that the store may not."""
        plans, archiver = self._current_plans(), self.history.archiver
        functions = {
            name: plan and advice.Declared(self.declared[name], plan) for name, plan in plans.items()
        }
        is_durable = archiver.is_mounted if archiver else not environment.is_space()
        return advice.App(self.settings, is_durable, functions, self.queue_size if self.on_zerogpu else None)

    def learners(self) -> dict[str, Learner]:
        """Of the functions that have `duration="auto"`."""
        conditions = {name: plan.conditions for name, plan in self._current_plans().items() if plan}
        return {
            name: self.learning.of(name, own.setup or "")
            for name, own in conditions.items()
            if own.duration_kind == "auto"
        }

    def _current_plans(self) -> dict[str, Plan | None]:
        """`None` for a function that was decorated for one request, and is gone."""
        return {name: planner() for name, planner in self._plans.copy().items()}

    def announce(self, queue_size: int | None) -> None:
        """The app is being served. The first time, log the advice."""
        self.queue_size = queue_size
        if not self.settings.disable and self._unannounced.acquire(blocking=False):
            advice.log_soon(self.history, self.app)

    def start(self) -> None:
        """Start the threads that work in the background, if they have not been."""
        if self.history.start() and self.settings.webhook_url is not None:
            from . import webhook

            webhook.start(self.settings.webhook_url, _weakly(self.verdict))

    def open(self, terms: Terms) -> Call:
        if self.settings.disable:
            return Call(terms._replace(time_limit=math.inf, memory_mb=None), "python", lambda *_: None)
        self.start()
        with self._counting:
            self.total_requests += 1
        return Call(terms, _gradio.request_source(), self.history.add)

    def calls(self) -> list[Call]:
        return [] if self._dispatcher is None else self._dispatcher.calls()

    def verdict(self) -> health.Verdict:
        """It reads neither a disk nor a GPU's driver, so it answers while those hang."""
        history, slots = self.history, self.max_concurrent or math.inf
        return health.judge(
            history.judged(), history.recent(1), self.calls(), slots, host.read(), time.time()
        )

    def readings(self) -> list[Reading]:
        """Read every device now, GPUs first, and tell admission what is free."""
        readings = self._read_devices(self.calls())
        # ZeroGPU gives each call a GPU of its own, so there is no memory to share out.
        self.dispatcher.measure([r for r in readings if r.device == "cpu" or not self.on_zerogpu])
        return readings

    def samples(self) -> list[Sample]:
        now = time.time()
        return [
            Sample(now, reading.device, reading.used_mb, self.dispatcher.reserved_mb(reading.device))
            for reading in self.readings()
        ]

    def _read_devices(self, calls: list[Call]) -> list[Reading]:
        if self.on_zerogpu:
            return [self._read_workers(calls), host.read()]
        return [*(inventory.read_gpus() if self._enable_gpu else []), host.read()]

    def _read_workers(self, calls: list[Call]) -> Reading:
        """The web process's view of CUDA is made up by `spaces`, so only workers can tell."""
        statuses = [call.status for call in calls if call.in_worker and call.status.started_at is not None]
        used_mb = sum((status.loaded_mb or 0) + (status.used_mb or 0) for status in statuses)
        total_mb = sum(status.total_mb or 0 for status in statuses) or None
        return Reading("cuda:0", environment.label(), total_mb, used_mb, own_mb=used_mb)


def _weakly(method: Callable[[], T]) -> Callable[[], T | None]:
    """A thread must not keep a dropped manager alive: it ends when this gives `None`."""
    reference = weakref.WeakMethod(method)
    return lambda: None if (alive := reference()) is None else alive()


def _stop_calls() -> None:
    """A daemon thread that is inside torch when the interpreter ends aborts the process."""
    calls = [call for engine in list(_engines) for call in engine.calls()]
    for call in calls:
        call.cancel("the program is exiting")
    deadline = time.monotonic() + _EXIT_WAIT_S
    for call in calls:
        call.wait_for_release(deadline)


@atexit.register
def _wind_down() -> None:
    _stop_calls()
    for engine in list(_engines):
        engine.history.close(_SAVE_WAIT_S)


def _on_sigterm(is_fatal: bool) -> None:
    if is_fatal:
        _stop_calls()
    for engine in list(_engines):
        engine.history.save()


_inherited: list[History] = []


def _forget_parent() -> None:
    """A forked child has none of the parent's threads, and must not use or close its database."""
    for engine in list(_engines):
        _inherited.append(engine.history)
        engine._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
