"""Makes one HTTP request that may carry a secret, so it follows no redirect and reads a bounded answer."""

from __future__ import annotations

import urllib.error
import urllib.request
from collections.abc import Mapping
from typing import NamedTuple


class Reply(NamedTuple):
    status: int
    text: str

    @property
    def is_redirect(self) -> bool:
        return 300 <= self.status < 400


class NoReply(Exception):
    """The server gave no HTTP answer. The message says why, and does not quote the URL."""

    def __init__(self, why: str, may_have_arrived: bool) -> None:
        super().__init__(why)
        self.may_have_arrived = may_have_arrived


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def request(
    url: str, headers: Mapping[str, str], body: bytes | None, timeout_s: float, max_bytes: int
) -> Reply:
    """Send a POST, or with no `body` a GET. `timeout_s` is for each wait, and not for the whole request."""
    try:
        sent = urllib.request.Request(url, body, {"User-Agent": "gpu-dash", **headers})
        try:
            answer = urllib.request.build_opener(_NoRedirects).open(sent, timeout=timeout_s)
        except urllib.error.HTTPError as refusal:
            answer = refusal
        with answer:
            return Reply(answer.status, answer.read(max_bytes).decode(errors="replace"))
    except urllib.error.URLError as error:
        raise NoReply(str(error.reason), may_have_arrived=False) from None
    except TimeoutError:
        raise NoReply(f"no answer within {timeout_s:g} s", may_have_arrived=True) from None
    except Exception as error:  # Its text may quote the URL or a header.
        raise NoReply(type(error).__name__, may_have_arrived=True) from None
