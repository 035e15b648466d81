"""Asks a running app for its verdict, over HTTP. No request here starts a call or joins Gradio's queue."""

from __future__ import annotations

import contextlib
import json
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

from ...core import http
from ...dashboard.routes import PREFIX
from ...insights.alerts.recovery import Evidence
from ...insights.health import VerdictWord
from .result import Status

TIMEOUT_S = 10
_MAX_BYTES = 2**18
_VERDICTS = typing.get_args(VerdictWord)


class Token(NamedTuple):
    """The dashboard's token for one app, or why that app is not sent one."""

    value: str | None
    why_none: str = "Set GPU_DASH_TOKEN to its token."


class App(NamedTuple):
    target: str
    url: str
    token: Callable[[], Token]
    """It is called only once the app has answered as gpu_dash, so no other app is sent the token."""
    hub_token: str | None = None
    """For a private Space."""

    def ask(self, with_details: bool) -> Status:
        try:
            reply = self._get(f"{PREFIX}/status")
            if (answer := _our_answer(reply)) is not None:
                return self._ask_gpu_dash(answer, with_details)
            if reply.is_redirect:
                why = f"It answered {reply.status}, a redirect, which is not followed."
                return self._status("unknown", why)
            # The first release has no status route.
            return self._ask_health("Upgrade its gpu_dash to see the reason.") or self._ask_plain_app()
        except http.NoReply as why:
            return self._status("down", f"It does not answer: {why}.")

    def _ask_gpu_dash(self, answer: dict[str, Any], with_details: bool) -> Status:
        hint = ""
        if with_details or "verdict" not in answer:
            token = self.token()
            hint = token.why_none if token.value is None else "It refused the token in GPU_DASH_TOKEN."
            if token.value is not None:
                query = "?details=1" if with_details else ""
                answer = _our_answer(self._get(f"{PREFIX}/status{query}", token.value)) or answer
        if answer.get("verdict") not in _VERDICTS:
            unknown = self._status("unknown", f"It runs gpu_dash, but its verdict needs its token. {hint}")
            return self._ask_health(f"The reason needs its token. {hint}") or unknown
        if not isinstance(details := answer.get("details"), dict):
            is_maintainer = answer["role"] == "maintainer"
            details = {
                "note": "Its history did not answer." if is_maintainer else f"More needs its token. {hint}"
            }
        status = self._status(answer["verdict"], str(answer.get("reason")))
        return status._replace(details=details, evidence=_evidence_in(answer))

    def _ask_health(self, reason: str) -> Status | None:
        word = self._get(f"{PREFIX}/health").text
        return self._status(word, reason) if word in _VERDICTS else None

    def _ask_plain_app(self) -> Status:
        if (code := self._get("/").status) >= 500:
            return self._status("down", f"It answered {code}.")
        with_code = f" with {code}" * (code != 200)
        return self._status(
            "running", f"It answers{with_code}, and has no gpu_dash routes, so its calls are unknown."
        )

    def _get(self, path: str, token: str | None = None) -> http.Reply:
        tokens = {"Authorization": token, "X-HF-Authorization": self.hub_token}
        headers = {name: f"Bearer {value}" for name, value in tokens.items() if value}
        return http.request(self.url + path, headers, None, TIMEOUT_S, _MAX_BYTES)

    def _status(self, verdict: str, reason: str) -> Status:
        return Status(self.target, verdict, reason, self.url)


def _our_answer(reply: http.Reply) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError, RecursionError):
        answer = json.loads(reply.text)
        if isinstance(answer, dict) and answer.get("role") in ("stranger", "viewer", "maintainer"):
            return answer
    return None


def _evidence_in(answer: dict[str, Any]) -> Evidence | None:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        failing, unproven, is_working = answer["evidence"]
        return Evidence([*map(str, failing)], [*map(str, unproven)], is_working is True)
    return None
