"""The learners of one manager. They read the store, so they outlast a restart and hear from replicas."""

from __future__ import annotations

import contextlib
import functools
import logging
import time
from collections import OrderedDict
from collections.abc import Callable

from ..history import Store, StoredCall
from .learner import WINDOW, Learner

_MOST_LEARNERS = 200
_REST_PER_FIT = 20
"""Fitting takes at most one part in this many of the history thread's time."""

log = logging.getLogger("gpu_dash")


class Learning:
    def __init__(self) -> None:
        self._learners: OrderedDict[tuple[str, str], Learner] = OrderedDict()
        self._restored: object = None
        self._fit_at = 0.0

    def of(self, function: str, setup: str) -> Learner:
        if (learner := self._learners.get((function, setup))) is None:
            learner = self._learners.setdefault((function, setup), Learner())
            if len(self._learners) > _MOST_LEARNERS:
                self._learners.popitem(last=False)
        return learner

    def catch_up(self, store: Callable[[], Store]) -> None:
        """For the history thread. `store` gives one that has every call so far."""
        if not self._learners or time.monotonic() < self._fit_at:
            return
        began, restored = time.thread_time(), (id(current := store()), current.taken_in)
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
