"""Runs the checks for alerts. One thread watches the app's health, and another reads the history."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Collection

from ...history import History
from ...history.recovery import retry_if_replaced
from .. import health
from . import history_alerts
from .health_alerts import HealthAlerts
from .outbox import Outbox

CHECK_EVERY_S = 1.0
_LOAD_WAIT_S = 20
"""How long the first alert may wait to learn what earlier runs have sent."""
_CPU_PER_SECOND_S = 0.01
"""A costly check of the history runs less often, so that it takes no more CPU time than this."""
_RECHECK_S = 60

log = logging.getLogger("gpu_dash")


class Watcher:
    """Its threads end when the history is closed, or when `state` returns `None`."""

    def __init__(
        self,
        outbox: Outbox,
        history: History,
        state: Callable[[], health.State | None],
        chosen: Callable[[], Collection[str] | None],
    ) -> None:
        self._outbox, self._history, self._state, self._chosen = outbox, history, state, chosen
        self._loaded = threading.Event()
        self._checked: object = None

    def start(self) -> None:
        for name, target in (("health", self._watch_health), ("history", self._watch_history)):
            threading.Thread(target=target, name=f"gpu-dash-{name}-alerts", daemon=True).start()

    def _watch_health(self) -> None:
        self._loaded.wait(_LOAD_WAIT_S)
        alerts = HealthAlerts(self._outbox)
        while self._run(lambda state: alerts.check(state, self._chosen() or ())):
            time.sleep(CHECK_EVERY_S)

    def _watch_history(self) -> None:
        cpu_s = time.thread_time()
        while self._run(lambda state: retry_if_replaced(lambda: self._check_history(state))):
            self._outbox.has_news.wait(
                CHECK_EVERY_S * max(1, (time.thread_time() - cpu_s) / _CPU_PER_SECOND_S)
            )
            cpu_s = time.thread_time()

    def _run(self, check: Callable[[health.State], None]) -> bool:
        """Run one check, and return whether to go on."""
        try:
            if self._history.is_closed or (state := self._state()) is None:
                return False
            check(state)
        except Exception:
            log.debug("A check for alerts has failed.", exc_info=True)
        return True

    def _check_history(self, state: health.State) -> None:
        history, outbox, chosen = self._history, self._outbox, self._chosen() or ()
        if outbox.has_news.is_set():
            outbox.has_news.clear()
            history.save()
        archiver = history.archiver
        is_restored = archiver is None or archiver.restored.is_set()
        if not self._loaded.is_set() and (archiver is None or archiver.has_read_events or is_restored):
            outbox.load(history.store())
            self._loaded.set()
        news = history.revision, chosen, state.now // _RECHECK_S
        if news == self._checked or not is_restored or not {"new_failure", "regression"} & set(chosen):
            return
        store, verdict = history.store(), state.verdict().word
        if store.rollups.complete_since() > 0:  # During a rebuild, every failure would look new.
            return
        outbox.load(store)
        if "new_failure" in chosen:
            history_alerts.report_new_failures(outbox, store, verdict, state.watched)
        if "regression" in chosen:
            history_alerts.report_regressions(outbox, store, verdict, state.watched, history.events.deploy)
        self._checked = news
