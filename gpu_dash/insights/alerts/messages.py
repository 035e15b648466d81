"""Defines `Alert`, and writes it as the JSON that a chat service or another receiver reads."""

from __future__ import annotations

import re
import time
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from ...core import environment
from ...core.text import printable

_HEADLINES = {
    "failing": "is failing",
    "recovered": "has recovered",
    "degraded": "is degraded",
    "new_failure": "has a new failure",
    "regression": "has a regression",
    "turned_away": "is turning visitors away",
    "down": "is down",
    "up": "is running again",
    "test": "can send alerts here",
}
_MAX_CHARS = 1200
"""With its link, a message then fits in Discord's 2,000 characters."""
_PLAIN_WORD = re.compile(r"""[("']?(?:[^\W_]+(?:[_'/-][^\W_]+)*|\d[\d.,]*\d|%)[)"'.,;:]{0,3}""")
_END_OF_WORD = re.compile(r"(.+?)([.,;:]?)")
_LOOKALIKES = str.maketrans(
    {
        "`": "'",
        "<": "\N{SINGLE LEFT-POINTING ANGLE QUOTATION MARK}",
        ">": "\N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK}",
        "@": "\N{FULLWIDTH COMMERCIAL AT}",
        "&": "\N{FULLWIDTH AMPERSAND}",
        ":": "\N{MODIFIER LETTER COLON}",
        "\\": "\N{FULLWIDTH REVERSE SOLIDUS}",
    }
)
"""Some services act on these characters even in a code span."""
_TEAMS_HOSTS = (".logic.azure.com", ".api.powerplatform.com")


class Alert(NamedTuple):
    event: str
    verdict: str
    reason: str
    """It has no error text, because that can quote a visitor's prompt."""
    space: str | None = None
    link: str | None = None
    call: str | None = None
    """The id of the call that shows the problem."""


def payload(alert: Alert, url: str) -> dict[str, Any]:
    """Return the JSON to post to `url`. Google Chat refuses fields that it does not know."""
    text, host = chat_text(alert), urlsplit(url).hostname or ""
    if host == "chat.googleapis.com":
        return {"text": text}
    fields = alert._asdict() | {"at": time.time(), "text": text, "content": text}
    fields["allowed_mentions"] = {"parse": []}
    return fields | _adaptive_card(alert) if host.endswith(_TEAMS_HOSTS) else fields


def chat_text(alert: Alert) -> str:
    """Return the text that a chat shows. Every word of it is inert in Markdown and in Slack's markup."""
    text = ""
    for word in map(_inert, _sentences(alert).split()):
        if len(text) + len(word) > _MAX_CHARS:
            text += " …"
            break
        text += f" {word}"
    return text.lstrip() + (f"\n{_safe_link(alert.link)}" if alert.link else "")


def _sentences(alert: Alert) -> str:
    call = f" (call {alert.call[:8]})" if alert.call and not alert.link else ""
    emulated = " (emulated)" if environment.is_emulated() else ""
    return f"{alert.space or 'The app'}{emulated} {_HEADLINES[alert.event]}. {alert.reason}{call}"


def _inert(word: str) -> str:
    """Put a word in a code span, unless it has nothing that a chat could format, link or ping."""
    if _PLAIN_WORD.fullmatch(word):
        return word
    parts = _END_OF_WORD.fullmatch(printable(word))
    assert parts is not None
    return f"`{parts[1].translate(_LOOKALIKES)}`{parts[2]}"


def _safe_link(link: str) -> str:
    return quote(link, safe=":/?=%[]+")


def _adaptive_card(alert: Alert) -> dict[str, Any]:
    words = {"type": "TextRun", "text": _sentences(alert)[:_MAX_CHARS]}  # A TextRun has no Markdown.
    card = {
        "$schema": "http://adaptivecards.io/schemas/adaptive-card.json",
        "type": "AdaptiveCard",
        "version": "1.2",
        "body": [{"type": "RichTextBlock", "inlines": [words]}],
        "actions": [{"type": "Action.OpenUrl", "title": "Open", "url": alert.link}] if alert.link else [],
    }
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}
    return {"type": "message", "attachments": [attachment]}
