"""Keeps the messages of this process's failed calls in memory. The store has them only on request."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

from ..core import call_ids
from ..core.records import CAUSED_BY_VISITOR, TURNED_AWAY, CallRecord
from .latest import Latest
from .rows import StoredCall

_REFUSALS = frozenset(CAUSED_BY_VISITOR + TURNED_AWAY)
_LATEST_CALLS = 1000
_DISTINCT = 500

_HOW_TO_KEEP = "The setting store_error_text keeps messages in the history."


@dataclass(frozen=True)
class _Message:
    id: str
    error: str
    chained_error: str | None


class _Buffer:
    """Holds the latest messages, and the last one of each kind of failure and of each distinct text.

    A frequent failure fills only the first of these, so a rare failure keeps its last message.
    """

    def __init__(self) -> None:
        self._by_id = Latest[_Message](_LATEST_CALLS)
        self._by_kind = Latest[_Message](_DISTINCT)
        self._by_text = Latest[_Message](_DISTINCT)

    def put(self, record: CallRecord, message: _Message) -> None:
        kind = hash((record.function, record.outcome, record.error_type, record.traceback))
        self._by_id.put(message.id, message)
        self._by_kind.put(kind, message)
        self._by_text.put(hash((kind, message.error, message.chained_error)), message)


class Messages:
    """The `error` and `chained_error` of this process's latest failed calls. No method takes a lock."""

    def __init__(self) -> None:
        self._failures = _Buffer()
        self._refusals = _Buffer()
        """Refusals have a buffer of their own, so that they cannot push out the failures."""
        self._by_id: weakref.WeakValueDictionary[str, _Message] = weakref.WeakValueDictionary()
        """Every message that a buffer still holds."""

    def add(self, record: CallRecord, chained_error: str | None) -> None:
        if record.error is not None:
            message = self._by_id[record.id] = _Message(record.id, record.error, chained_error)
            (self._refusals if record.outcome in _REFUSALS else self._failures).put(record, message)

    def restore(self, call: StoredCall) -> StoredCall:
        """Return the call with its `error` and `chained_error`, if they are in memory."""
        if (message := self._by_id.get(call.id)) is None:
            return call
        return call._replace(error=message.error, chained_error=message.chained_error)

    def search(self, text: str) -> list[str]:
        """Return the ids of the calls whose `error` or `chained_error` contains `text`, ignoring case."""
        wanted = text.casefold()
        messages = filter(None, (reference() for reference in reversed(self._by_id.valuerefs())))
        return [
            message.id
            for message in messages
            if wanted in message.error.casefold() or wanted in (message.chained_error or "").casefold()
        ]

    def why_gone(self, call: StoredCall) -> str:
        """Return a sentence or two that say why a failed call has no message."""
        if call_ids.is_from_this_process(call.id):
            return f"Newer failures have replaced this message in memory. {_HOW_TO_KEEP}"
        return (
            "Another process recorded this call, such as the app before a restart or a replica, and kept its "
            f"message only in memory. {_HOW_TO_KEEP}"
        )
