"""Runs the self-test's checks one after another, on a thread of its own."""

from __future__ import annotations

import contextvars
import threading
import time
from collections.abc import Callable
from concurrent import futures
from functools import partial
from typing import Any

from ...compat import gradio_internals
from ..engine import Engine
from . import calls, report, services
from .report import Result

CALL_WAIT_S = 240
"""This covers gpu_dash's queue, ZeroGPU's queue and the reservation."""
SERVICE_WAIT_S = 30


class SelfTest:
    """One run of the self-test, which starts when the object is made.

    Args:
        http_request: The maintainer's request. ZeroGPU charges the visitor whose token it carries.
        has_hub_token: Whether that token came from the Hub's page, which knows who is signed in.
    """

    def __init__(self, engine: Engine, http_request: Any, has_hub_token: bool) -> None:
        self.started_at = time.time()
        self.current: str | None = None
        """The name of the check that is running."""
        self.results: list[tuple[str, Result]] = []
        self.report: str | None = None
        """The text to paste, once every check has ended."""
        self._http_request, self._has_hub_token = http_request, has_hub_token
        threading.Thread(target=self._run, args=(engine,), name="gpu-dash-self-test", daemon=True).start()

    @property
    def summary(self) -> str:
        return report.summary(self.results)

    def _run(self, engine: Engine) -> None:
        on_device = calls.CallChecks(engine)
        if engine.on_zerogpu:
            gradio_internals.enter_request(self._http_request)
        checks: dict[str, tuple[Callable[[], Result], float]] = {
            "GPU call": (on_device.gpu_call, CALL_WAIT_S),
            "Memory cap": (on_device.memory_limit, CALL_WAIT_S),
            "Time limit": (on_device.time_limit, CALL_WAIT_S),
            "Archive": (partial(services.archive, engine), SERVICE_WAIT_S),
            "Webhook": (partial(services.webhook, engine), SERVICE_WAIT_S),
        }
        for name, (check, wait_s) in checks.items():
            self.current = name
            self.results.append((name, _result_within(wait_s, check)))
        notes = [f"Quota: about {on_device.held_s:.1f} s, {self._payer()}"] if engine.on_zerogpu else []
        self.current, self._http_request = None, None
        self.report = report.write(self.started_at, notes, self.results)

    def _payer(self) -> str:
        if self._has_hub_token:
            return "under the token from the Hub's page"
        if "x-ip-token" in getattr(self._http_request, "headers", ()):
            return "under the token that the proxy added"
        return "from the Space's shared pool, as the request had no visitor's token"


def _result_within(wait_s: float, check: Callable[[], Result]) -> Result:
    """Run a check on a daemon thread, so that one which hangs holds up neither the others nor the exit."""
    result: futures.Future[Result] = futures.Future()

    def run() -> None:
        try:
            result.set_result(check())
        except Exception as error:
            result.set_result(Result("failed", f"{type(error).__name__}: {error}"))

    threading.Thread(
        target=contextvars.copy_context().run, args=(run,), name="gpu-dash-self-test", daemon=True
    ).start()
    try:
        return result.result(wait_s)
    except futures.TimeoutError:
        return Result("failed", f"It had not ended after {wait_s:g} s.")
