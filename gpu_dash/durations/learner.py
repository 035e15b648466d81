"""Learns each function's run time from the stored calls, and forecasts how long to reserve.

A `Learner` handles one function. The `LearnerRegistry` holds all the learners of a manager, and refits them
on the background thread that writes the history. Learners read their calls from the history store, so their
training data survives a restart and includes the calls of the Space's other replicas.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..core import quota
from ..core.records import CallRecord
from ..history import Store, StoredCall
from ..history.recovery import retry_if_replaced
from . import bounds
from .features import Features, to_json
from .model import Model

WINDOW = 600
"""How many of a function's latest calls the model is fitted to."""
_BACKOFF_FACTOR = 2
"""Each call that exceeds its reservation multiplies the following reservations by this factor."""
_SUCCESSES_TO_END_BACKOFF = 10
"""Reservations return to normal after this many calls succeed with no reservation exceeded in between."""
_MAX_BACKOFF_STEPS = 8
_MAX_LEARNERS = 200
_PAUSE_FACTOR = 20
"""The pause after fitting is this many times as long as the fitting took, to limit its CPU use."""

log = logging.getLogger("gpu_dash")


class Forecast(NamedTuple):
    """The prediction for one call."""

    features_json: str
    """The call's features as JSON, the form in which they are stored."""
    predicted_s: float | None = None
    need_s: float | None = None
    """The seconds to reserve, or `None` to use the default duration."""

    def duration_s(self, scale: float, default_s: int | None) -> int | None:
        """Return the `duration` to ask for, which is never more than the default.

        The `spaces` client multiplies the `duration` by `scale`. If `default_s` is `None`, the platform's
        default applies.
        """
        if self.need_s is None or self.need_s > scale * (default_s or quota.PLATFORM_DURATION_S):
            return default_s
        return min(quota.duration_for(self.need_s, scale), default_s or quota.PLATFORM_DURATION_S)


class Learner:
    """Learns one function's run time.

    `forecast` and `note` run as part of each call and must never delay it, so they take no lock. `refit` is
    slow, so it runs on the background thread that writes the history.
    """

    def __init__(self) -> None:
        self.model: Model | None = None
        self.calls = 0
        """How many successful calls the last refit read."""
        self.is_due = True
        """True if the model should be refitted."""
        self._calls_since_fit = 0
        self._overruns = 0
        self._successes = 0
        self._stored_overruns = 0

    @property
    def backoff(self) -> int:
        """The factor by which reservations are raised, because recent calls exceeded their reservations."""
        return int(_BACKOFF_FACTOR ** min(_MAX_BACKOFF_STEPS, max(self._overruns, self._stored_overruns)))

    def forecast(self, features: Features, time_limit_s: float | None) -> Forecast:
        model, stored = self.model, to_json(features)
        if model is None or (predicted_s := model.predict_s(features)) is None:
            return Forecast(stored)
        return Forecast(
            stored, predicted_s, model.bound.reservation_s(predicted_s, time_limit_s) * self.backoff
        )

    def note(self, record: CallRecord | StoredCall, predicted_s: float | None) -> None:
        """Update the `backoff` factor after a call has ended, and decide whether a refit is due.

        The call's data is not kept here: `refit` reads it from the store.
        """
        if record.outcome == "reservation_exceeded":
            self._overruns, self._successes = self._overruns + 1, 0
        elif record.outcome == "ok" and record.fallback_reason is None:
            self._successes += 1
            if self._successes >= _SUCCESSES_TO_END_BACKOFF:
                self._overruns = 0
        elif record.outcome != "time_limit":
            return
        self._calls_since_fit += 1
        model = self.model
        if (
            model is None
            or predicted_s is None
            or self.backoff > 1
            or self._calls_since_fit > model.calls // 20
            or (record.run_s or 0) + bounds.SLACK_S > model.bound.run_s(predicted_s)
            or (record.startup_s or 0) > model.bound.longest_cold_start_s
        ):
            self.is_due = True

    def refit(self, read: Callable[[], Sequence[StoredCall]]) -> None:
        """Fit a new model to the calls that `read` returns, which must be the latest calls, newest first."""
        from . import fitting  # Imported late, so that only apps that learn durations import numpy.

        # Reset these first, so that a call which ends during the fit can request another refit.
        self.is_due, self._calls_since_fit = False, 0
        try:
            calls = read()
            self.model = fitting.fit(calls)
        except Exception:
            self.model = None
            raise
        self.calls = sum(call.outcome == "ok" for call in calls)
        self._stored_overruns = _count_recent_overruns(calls)


def _count_recent_overruns(calls: Sequence[StoredCall]) -> int:
    """Count the recent stored calls that exceeded their reservation.

    With this count, the backoff also applies after a restart and on other replicas.
    """
    overruns = successes = 0
    for call in calls:
        successes += call.outcome == "ok"
        if call.outcome == "reservation_exceeded":
            overruns, successes = overruns + 1, 0
        elif successes >= _SUCCESSES_TO_END_BACKOFF:
            break
    return overruns


class LearnerRegistry:
    """Holds one `Learner` for each function name and `setup`, the hash of the function's code and GPU."""

    def __init__(self) -> None:
        self._learners: OrderedDict[tuple[str, str], Learner] = OrderedDict()
        self._restored: object = None
        self._next_fit_at = 0.0

    def learner_for(self, function: str, setup: str) -> Learner:
        if (learner := self._learners.get((function, setup))) is None:
            learner = self._learners.setdefault((function, setup), Learner())
            if len(self._learners) > _MAX_LEARNERS:
                self._learners.popitem(last=False)
        return learner

    def catch_up(self, store: Callable[[], Store]) -> None:
        """Refit the learners that are due, or all of them if calls were restored from the archive.

        This runs on the history thread. `store` returns a store that contains every call so far.
        """
        if not self._learners or time.monotonic() < self._next_fit_at:
            return
        began, restored = time.thread_time(), (id(current := store()), current.restored_calls)
        has_new_history, self._restored = restored != self._restored, restored
        for (function, setup), learner in self._learners.copy().items():
            if learner.is_due or has_new_history:
                try:
                    learner.refit(functools.partial(_timed_calls, store, function, setup))
                except Exception as error:
                    warn_once(function, type(error).__name__)
                    log.debug("The fit failed.", exc_info=True)
        self._next_fit_at = time.monotonic() + _PAUSE_FACTOR * (time.thread_time() - began)


def from_store(store: Store) -> dict[str, Learner]:
    """Return a fitted Learner for each function with `duration="auto"`, for use when no app is running.

    Each learner is fitted to the calls that have the same `setup` (hash of code and GPU) as the function's
    latest call with a prediction.
    """
    learners = {}
    latest = "(SELECT function, setup, max(started_at) FROM calls WHERE predicted_s IS NOT NULL GROUP BY 1)"
    for function, setup in store.table("function, setup", latest)[:_MAX_LEARNERS]:
        learners[function] = Learner()
        with contextlib.suppress(Exception):
            learners[function].refit(functools.partial(_timed_calls, lambda: store, function, setup))
    return learners


def _timed_calls(store: Callable[[], Store], function: str, setup: str) -> list[StoredCall]:
    return retry_if_replaced(lambda: store().latest_runs(function, setup, WINDOW, timed=True))


@functools.lru_cache(maxsize=_MAX_LEARNERS)
def warn_once(function: str, error_type: str) -> None:
    log.warning('%s asks for its default duration, as duration="auto" failed: %s.', function, error_type)
