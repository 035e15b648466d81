"""One function's learning. `forecast` and `note` are on a call's path and take no lock; `refit` is not."""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..core import quota
from ..core.records import CallRecord
from ..history import Store, StoredCall
from . import bounds
from .features import Figures
from .model import Model

WINDOW = 600
"""It learns from this many of the latest calls."""
_BACKOFF = 2
_CALM_CALLS = 10
"""Each call that is cut short multiplies what is asked by _BACKOFF, until this many in a row end well."""
_MOST_CUTS = 8


class Forecast(NamedTuple):
    figures: str
    """As they are stored."""
    predicted_s: float | None = None
    need_s: float | None = None
    """What to reserve, or `None` for the default."""

    def duration_s(self, scale: float, default_s: int | None) -> int | None:
        """Never more than the default, of which `None` is the platform's."""
        if self.need_s is None or self.need_s > scale * (default_s or quota.PLATFORM_DURATION_S):
            return default_s
        return min(quota.duration_for(self.need_s, scale), default_s or quota.PLATFORM_DURATION_S)


class Learner:
    def __init__(self) -> None:
        self.model: Model | None = None
        self.calls = 0
        self.is_due = True
        self._unfitted = 0
        self._cuts = 0
        self._calm = 0
        self._stored_cuts = 0

    @property
    def backoff(self) -> int:
        return int(_BACKOFF ** min(_MOST_CUTS, max(self._cuts, self._stored_cuts)))

    def forecast(self, figures: Figures, time_limit_s: float | None) -> Forecast:
        model, stored = self.model, _encode(figures)
        if model is None or (predicted_s := model.predict_s(figures)) is None:
            return Forecast(stored)
        return Forecast(
            stored, predicted_s, model.bound.reservation_s(predicted_s, time_limit_s) * self.backoff
        )

    def note(self, record: CallRecord | StoredCall, predicted_s: float | None) -> None:
        """The call has ended. What it shows will reach `refit` by way of the store."""
        if record.outcome == "reservation_exceeded":
            self._cuts, self._calm = self._cuts + 1, 0
        elif record.outcome == "ok" and record.fallback_reason is None:
            self._calm += 1
            if self._calm >= _CALM_CALLS:
                self._cuts = 0
        elif record.outcome != "time_limit":
            return
        self._unfitted += 1
        model = self.model
        if (
            model is None
            or predicted_s is None
            or self.backoff > 1
            or self._unfitted > model.calls // 20
            or (record.run_s or 0) + bounds.SLACK_S > model.bound.run_s(predicted_s)
            or (record.startup_s or 0) > model.bound.longest_cold_start_s
        ):
            self.is_due = True

    def refit(self, read: Callable[[], Sequence[StoredCall]]) -> None:
        """`read` gives the latest calls, newest first."""
        from . import fitting  # Other programs are spared the import of numpy.

        self.is_due, self._unfitted = False, 0  # First, so that a call that ends meanwhile is not missed.
        try:
            calls = read()
            self.model = fitting.fit(calls)
        except Exception:
            self.model = None
            raise
        self.calls = sum(call.outcome == "ok" for call in calls)
        self._stored_cuts = _recent_cuts(calls)


_encode = json.JSONEncoder(separators=(",", ":")).encode


def _recent_cuts(calls: Sequence[StoredCall]) -> int:
    """So that a restart, or another replica, backs off too."""
    cuts = calm = 0
    for call in calls:
        calm += call.outcome == "ok"
        if call.outcome == "reservation_exceeded":
            cuts, calm = cuts + 1, 0
        elif calm >= _CALM_CALLS:
            break
    return cuts


_MOST_LEARNERS = 200
_REST_PER_FIT = 20
"""Fitting takes at most one part in this many of the history thread's time."""

log = logging.getLogger("gpu_dash")


class LearnerRegistry:
    def __init__(self) -> None:
        self._learners: OrderedDict[tuple[str, str], Learner] = OrderedDict()
        self._restored: object = None
        self._fit_at = 0.0

    def learner_for(self, function: str, setup: str) -> Learner:
        if (learner := self._learners.get((function, setup))) is None:
            learner = self._learners.setdefault((function, setup), Learner())
            if len(self._learners) > _MOST_LEARNERS:
                self._learners.popitem(last=False)
        return learner

    def catch_up(self, store: Callable[[], Store]) -> None:
        """For the history thread. `store` gives one that has every call so far."""
        if not self._learners or time.monotonic() < self._fit_at:
            return
        began, restored = time.thread_time(), (id(current := store()), current.restored_calls)
        is_news, self._restored = restored != self._restored, restored
        for (function, setup), learner in self._learners.copy().items():
            if learner.is_due or is_news:
                try:
                    learner.refit(functools.partial(_timed_calls, store, function, setup))
                except Exception as error:
                    warn_once(function, type(error).__name__)
                    log.debug("The fit failed.", exc_info=True)
        self._fit_at = time.monotonic() + _REST_PER_FIT * (time.thread_time() - began)


def from_store(store: Store) -> dict[str, Learner]:
    """What each function had learnt by its last call, for when no app is running."""
    learners = {}
    latest = "(SELECT function, setup, max(started_at) FROM calls WHERE predicted_s IS NOT NULL GROUP BY 1)"
    for function, setup in store.table("function, setup", latest)[:_MOST_LEARNERS]:
        learners[function] = Learner()
        with contextlib.suppress(Exception):
            learners[function].refit(functools.partial(_timed_calls, lambda: store, function, setup))
    return learners


def _timed_calls(store: Callable[[], Store], function: str, setup: str) -> list[StoredCall]:
    return store().latest_runs(function, setup, WINDOW, timed=True)


@functools.lru_cache(maxsize=_MOST_LEARNERS)
def warn_once(function: str, error_type: str) -> None:
    log.warning('%s asks for its default duration, as duration="auto" failed: %s.', function, error_type)
