"""Posts an alert to the webhook, and says how that went."""

from __future__ import annotations

import json
import re
import time
from typing import NamedTuple
from urllib.parse import urlsplit

from ...core import http
from ...core.text import printable, without_tokens
from .messages import Alert, payload

RETRY_AFTER_S = (5.0, 30.0)
_TIMEOUT_S = 10
_MAX_ANSWER_BYTES = 4096
_SHOWN_CHARS = 200


class Delivery(NamedTuple):
    event: str
    at: float
    status: int | None
    """The HTTP status, or `None` if there was no answer."""
    answer: str
    """The start of the answer, or why there was none. It never has the secret parts of the URL."""
    may_have_arrived: bool

    @property
    def has_arrived(self) -> bool:
        return self.status is not None and self.status < 300

    @property
    def is_worth_retrying(self) -> bool:
        if self.status is None:
            return not self.may_have_arrived
        return self.status >= 500 or self.status == 429

    def describe(self) -> str:
        if self.status is None:
            return f"The webhook did not answer: {self.answer}."
        if 300 <= self.status < 400:  # A redirected POST would arrive as an empty GET.
            return f"The webhook answered {self.status}, a redirect. Use the address that it leads to."
        return f"The webhook answered {self.status}" + (f": {self.answer}" if self.answer else ".")


def deliver(url: str, alert: Alert) -> Delivery:
    """Post an alert, and try again twice if the server is unreachable or busy."""
    delivery = post(url, alert)
    for wait_s in RETRY_AFTER_S:
        if delivery.is_worth_retrying:
            time.sleep(wait_s)
            delivery = post(url, alert)
    return delivery


def post(url: str, alert: Alert) -> Delivery:
    body, headers = json.dumps(payload(alert, url)).encode(), {"Content-Type": "application/json"}
    try:
        status, text = http.request(url, headers, body, _TIMEOUT_S, _MAX_ANSWER_BYTES)
    except http.NoReply as why:
        return Delivery(alert.event, time.time(), None, _shown(str(why), url), why.may_have_arrived)
    return Delivery(alert.event, time.time(), status, _shown(text, url), status < 300)


def _shown(text: str, url: str) -> str:
    """Return the start of an answer. An error page often repeats the URL's path, which is the secret."""
    parts = urlsplit(url)
    for secret in re.findall(r"[\w%.~+-]{6,}", f"{parts.password or ''} {parts.path} {parts.query}"):
        text = text.replace(secret, "…")
    return printable(" ".join(without_tokens(text).split()))[:_SHOWN_CHARS]
