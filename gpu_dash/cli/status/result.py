"""Defines `Status`, the answer about one target, and bounds whatever a server has put into it."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...core.text import clip, without_tokens
from ...insights.alerts.recovery import Evidence

BROKEN = ("failing", "down")
_MAX_TEXT = 500


class Status(NamedTuple):
    target: str
    verdict: str
    reason: str
    """It has no error text and no line of a log, so it may be posted to a chat."""
    url: str | None = None
    stage: str | None = None
    """The Space's stage on the Hub."""
    details: dict[str, Any] | None = None
    evidence: Evidence | None = None
    """What the app's calls show of a recovery, if it has said more than its verdict."""

    def as_json(self, with_details: bool) -> dict[str, Any]:
        fields = (self.details or {}) | self._asdict()
        result: dict[str, Any] = _bounded(fields, _LINE | _DETAILS if with_details else _LINE)
        return result


class _List(NamedTuple):
    item: object
    limit: int


def _fields(names: str) -> dict[str, object]:
    return dict.fromkeys(names.split())


_LINE = _fields("target verdict reason url stage")
_DETAILS = {
    "failures": _List(
        _fields("function outcome error_type cause place calls last_at last_call began_in cure"), 5
    ),
    "deploy": _fields("id started_at summary")
    | {
        "changes": _List(_fields("what before after pin pin_in"), 20),
        "regressions": _List(_fields("function kind reason"), 10),
    },
    "advice": _List(_fields("kind function title paste paste_in"), 5),
    "known_error": _fields("slug cause cure"),
    "log": _List(None, 30),
    "note": None,
}
"""The shape of the JSON. `None` stands for a text or a number."""


def _bounded(value: object, shape: object) -> Any:
    """Return the parts of `value` that `shape` has. A part that is missing or of another type is empty."""
    if isinstance(shape, _List):
        items = value[: shape.limit] if isinstance(value, list) else []
        return [bounded for item in items if (bounded := _bounded(item, shape.item)) is not None]
    if isinstance(shape, dict):
        if not isinstance(value, dict):
            return None
        return {key: _bounded(value.get(key), own) for key, own in shape.items()}
    if isinstance(value, str):
        return clip(without_tokens(value), _MAX_TEXT)
    return value if isinstance(value, int | float) and abs(value) < 1e15 else None
