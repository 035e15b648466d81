"""Posts one message to a URL each time that the app starts failing or recovers."""

from __future__ import annotations

import html
import json
import logging
import os
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable

from .health import Verdict

CHECK_EVERY_S = 1.0
RETRY_AFTER_S = (5.0, 30.0)
_TIMEOUT_S = 10

log = logging.getLogger("gpu_dash")


def start(url: str, verdict: Callable[[], Verdict | None]) -> None:
    """Start a thread that watches the app's health. It ends when `verdict` returns `None`."""
    threading.Thread(target=_watch, args=(url, verdict), name="gpu-dash-webhook", daemon=True).start()


def _watch(url: str, verdict: Callable[[], Verdict | None]) -> None:
    was_failing = False
    while (now := verdict()) is not None:
        if (now.word == "failing") != was_failing:
            was_failing = not was_failing
            _deliver(url, _message(now))
        time.sleep(CHECK_EVERY_S)


def _message(verdict: Verdict) -> bytes:
    app = os.environ.get("SPACE_ID") or "The app"
    failing = verdict.word == "failing"
    # Chat services render `text` and `content` as markup, so no function's name goes in them.
    line = f"{html.escape(app)} {'is failing' if failing else 'has recovered'}."
    fields = {
        "event": "failing" if failing else "recovered",
        "verdict": verdict.word,
        "reason": verdict.reason,
    }
    space = {"space": os.environ.get("SPACE_ID") or None, "at": time.time()}
    return json.dumps(fields | space | {"text": line, "content": line}).encode()


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Refuses redirects. A redirected POST would arrive as an empty GET, and would seem to be delivered."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def _deliver(url: str, body: bytes) -> None:
    headers = {"Content-Type": "application/json", "User-Agent": "gpu-dash"}
    for wait_s in (0, *RETRY_AFTER_S):
        time.sleep(wait_s)
        try:
            request = urllib.request.Request(url, body, headers)
            urllib.request.build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_S).close()
            return
        except urllib.error.HTTPError as error:
            error.close()
            why, try_again = f"it answered {error.code}", error.code >= 500 or error.code == 429
        except urllib.error.URLError as error:
            why, try_again = str(error.reason), True
        except Exception as error:  # The message may have arrived. The error's text may quote the secret URL.
            why, try_again = type(error).__name__, False
        if not try_again:
            break
    log.warning("A change in health could not be sent to GPU_DASH_WEBHOOK_URL: %s.", why)
