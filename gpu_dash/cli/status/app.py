"""Asks a running app for its verdict, over HTTP. No request here starts a call or joins Gradio's queue."""

from __future__ import annotations

import contextlib
import json
import typing
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ...core import http
from ...dashboard.routes import PREFIX
from ...insights.health import VerdictWord
from .result import Status

TIMEOUT_S = 10
_MAX_BYTES = 2**18
_VERDICTS = typing.get_args(VerdictWord)


class Token(NamedTuple):
    """The dashboard's token for one app, or why that app is not sent one."""

    value: str | None
    why_none: str = "Set GPU_DASH_TOKEN to its token."


def ask(
    target: str,
    url: str,
    token: Callable[[], Token],
    with_details: bool,
    headers: Mapping[str, str] | None = None,
) -> Status:
    """Return the status of the app at `url`. Only an app that has gpu_dash may be sent the token."""
    try:
        verdict, reason, details = _ask(url, token, with_details, headers or {})
    except http.NoReply as why:
        return Status(target, "down", f"It does not answer: {why}.", url)
    return Status(target, verdict, reason, url, details=details)


def _ask(
    url: str, get_token: Callable[[], Token], with_details: bool, headers: Mapping[str, str]
) -> tuple[str, str, dict[str, Any] | None]:
    def get(path: str, token: str | None = None) -> http.Reply:
        bearer = {"Authorization": f"Bearer {token}"} if token else {}
        return http.request(url + path, {**headers, **bearer}, None, TIMEOUT_S, _MAX_BYTES)

    reply, hint = get(f"{PREFIX}/status"), ""
    answer = _our_answer(reply)
    if answer is not None and (with_details or "verdict" not in answer):
        token = get_token()
        hint = token.why_none if token.value is None else "It refused the token in GPU_DASH_TOKEN."
        if token.value is not None:
            answer = _our_answer(get(f"{PREFIX}/status{'?details=1' * with_details}", token.value)) or answer
    if answer is not None and answer.get("verdict") in _VERDICTS:
        if not isinstance(details := answer.get("details"), dict):
            is_maintainer = answer["role"] == "maintainer"
            details = {
                "note": "Its history did not answer." if is_maintainer else f"More needs its token. {hint}"
            }
        return answer["verdict"], str(answer.get("reason")), details
    if reply.is_redirect:
        return (
            "unknown",
            f"It answered {reply.status}, a redirect, which is not followed. Give the new address.",
            None,
        )
    if (word := get(f"{PREFIX}/health").text) in _VERDICTS:  # The first release has no status route.
        return (
            word,
            f"The reason needs its token. {hint}" if hint else "Upgrade its gpu_dash to see the reason.",
            None,
        )
    if answer is not None:
        return "unknown", f"It runs gpu_dash, but its verdict needs its token. {hint}", None
    if (status := get("/").status) >= 500:
        return "down", f"It answered {status}.", None
    if status >= 300:
        return "unknown", f"It answered {status}, and has no gpu_dash routes at this address.", None
    return "running", "It answers. It has no gpu_dash routes, so its calls are unknown.", None


def _our_answer(reply: http.Reply) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError, RecursionError):
        answer = json.loads(reply.text)
        if isinstance(answer, dict) and answer.get("role") in ("stranger", "viewer", "maintainer"):
            return answer
    return None
