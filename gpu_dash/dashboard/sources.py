"""Defines where the dashboard's data comes from: a running app, or stored history with no app."""

from __future__ import annotations

import functools
import math
import time
from abc import ABC, abstractmethod

from ..config.settings import Settings
from ..core import environment
from ..core.call_state import CallSpec
from ..durations import learner
from ..history import Store, StoredCall, paths
from ..history.messages import Messages
from ..history.snapshot import Snapshot
from ..insights import advice, summaries
from ..insights.deploys.report import Regression, Report
from ..insights.deploys.timeline import Deploy
from ..insights.explain.call import Explanation, explain
from ..runtime.engine import Engine
from .query import RANGES

_MAX_FUNCTIONS = 500
_REGRESSIONS_FRESH_S = 600
_ADVICE_FRESH_S = 2, 60
"""The advice is reused for 1,000 times as long as it took to make, within these bounds in seconds."""


class DataSource(ABC):
    engine: Engine | None = None
    default_range = "24h"
    is_emulated: bool
    """Whether the calls are the emulator's."""

    def __init__(self) -> None:
        self.last_success_at: float | None = None
        self._stored_functions: set[str] = set()
        self._advice = advice.Report([], [])
        self._advice_stale_at = self._regressions_stale_at = -math.inf
        self._regressions: dict[str, list[Regression] | None] = {}

    @property
    @abstractmethod
    def settings(self) -> Settings: ...

    @abstractmethod
    def store(self) -> Store:
        """Return the store, with every finished call written to it. This may wait for the disk."""

    @abstractmethod
    def app(self) -> advice.App: ...

    @abstractmethod
    def learners(self) -> dict[str, learner.Learner]: ...

    @abstractmethod
    def messages(self) -> Messages: ...

    @abstractmethod
    def explain(self, store: Store, call: StoredCall) -> Explanation: ...

    def price_per_hour(self) -> float | None:
        """Return the hardware's price, if it is set. On ZeroGPU, the app does not pay by the hour."""
        is_zerogpu = self.is_emulated or (self.engine is not None and self.engine.on_zerogpu)
        return None if is_zerogpu else self.settings.price_per_hour

    def regressions_of(self, deploy: Deploy) -> list[Regression] | None:
        """Return a deploy's regressions. Those of a deploy that ended a while ago are reused for a while."""
        now, history = time.time(), self.engine and self.engine.history
        if deploy.replaced_at > now - _REGRESSIONS_FRESH_S or (history and history.is_restoring):
            return Report(deploy).regressions_if_known
        if now >= self._regressions_stale_at:
            self._regressions, self._regressions_stale_at = {}, now + _REGRESSIONS_FRESH_S
        if deploy.key not in self._regressions:
            self._regressions[deploy.key] = Report(deploy).regressions_if_known
        return self._regressions[deploy.key]

    def revision(self) -> int:
        """Return a number that changes whenever a call ends."""
        return 0 if self.engine is None else self.engine.history.revision

    def specs(self) -> dict[str, CallSpec]:
        """Return how each of the app's functions is declared now, by name."""
        return {} if self.engine is None else self.engine.registry.specs.copy()

    def function_names(self) -> list[str]:
        """Return the names of the declared and the stored functions, without reading the disk."""
        return sorted(self._stored_functions | self.specs().keys())[:_MAX_FUNCTIONS]

    def remember_overall_facts(self, store: Store) -> None:
        """Read what the menus and the verdict show about stored history, as they never wait for the disk."""
        self._stored_functions = store.function_names()
        self.last_success_at = summaries.last_success_at(store)

    def advice(self, store: Store) -> advice.Report:
        if time.monotonic() >= self._advice_stale_at:
            began = time.thread_time()
            self._advice = advice.report(store, self.app())
            shortest_s, longest_s = _ADVICE_FRESH_S
            fresh_s = max(shortest_s, min(longest_s, 1000 * (time.thread_time() - began)))
            self._advice_stale_at = time.monotonic() + fresh_s
        return self._advice


class RunningApp(DataSource):
    engine: Engine

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self.engine, self.is_emulated = engine, environment.is_emulated()

    @property
    def settings(self) -> Settings:
        return self.engine.settings

    def store(self) -> Store:
        return self.engine.history.store()

    def app(self) -> advice.App:
        return self.engine.app()

    def learners(self) -> dict[str, learner.Learner]:
        return self.engine.learners()

    def messages(self) -> Messages:
        return self.engine.history.messages

    def explain(self, store: Store, call: StoredCall) -> Explanation:
        folders = paths.inputs_folders(self.engine.settings, self.is_emulated)
        return explain(store, call, folders, self.engine.history.details.output_of(call.id))


class StoredHistory(DataSource):
    """A copy of an app's history, for `gpu-dash serve`."""

    def __init__(self, snapshot: Snapshot, settings: Settings, is_emulated: bool = False) -> None:
        super().__init__()
        self.is_emulated = is_emulated
        self.problems, self.copied_at = snapshot.problems, time.time()
        self.last_call_at = next((call.started_at for call in snapshot.store.latest_calls(1)), None)
        self._store, self._settings = snapshot.store, settings
        self._learners = functools.cache(functools.partial(learner.from_store, snapshot.store))
        age_s = self.copied_at - (self.last_call_at or self.copied_at)
        self.default_range = next(key for key, each in RANGES.items() if each.span_s > 2 * age_s)

    @property
    def settings(self) -> Settings:
        return self._settings

    def store(self) -> Store:
        return self._store

    def app(self) -> advice.App:
        return advice.App(self._settings, is_durable=True)

    def learners(self) -> dict[str, learner.Learner]:
        return self._learners()

    def messages(self) -> Messages:
        return Messages()

    def explain(self, store: Store, call: StoredCall) -> Explanation:
        return explain(store, call, paths.inputs_folders(self._settings, self.is_emulated))
