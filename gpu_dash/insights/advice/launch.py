"""The advice in the log, when the app begins to be served."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable

from ...history import History
from .evidence import App
from .reports import report

_RESTORE_WAIT_S = 15.0

log = logging.getLogger("gpu_dash")


def log_soon(history: History, app: Callable[[], App]) -> None:
    def run() -> None:
        try:
            app()  # This makes the learners too, so that they have read the history before the first call.
            if history.archiver is not None:
                history.archiver.restored.wait(_RESTORE_WAIT_S)
            for item in report(history.store(), app()).advice:
                log.warning("gpu_dash advises: %s", item.as_text())
        except Exception:
            log.debug("No advice could be given.", exc_info=True)

    with contextlib.suppress(RuntimeError):  # No thread can be started.
        threading.Thread(target=run, name="gpu-dash-advice", daemon=True).start()
