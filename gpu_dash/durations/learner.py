"""One function's learning. `forecast` and `note` are on a call's path and take no lock; `refit` is not."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..core import quota
from ..core.records import CallRecord
from ..history import StoredCall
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
