"""Making stored calls, and reading a store back."""

import time

from gpu_dash import CallRecord
from gpu_dash.history import StoredCall
from gpu_dash.history.rows import DAY_S
from gpu_dash.insights import summaries


def record(id, outcome="ok", at=None, function="f", **fields):
    at = time.time() - 10 if at is None else at
    return CallRecord(id=str(id), function=function, outcome=outcome, priority="low", started_at=at, **fields)


def call(*args, **fields):
    return StoredCall.from_record(record(*args, **fields))


def ids(store):
    return [call.id for call in store.calls_after(0, "", 10**6)]


def counted(store):
    """By the roll-ups, as the charts count."""
    today = int(time.time() // DAY_S)
    return summaries.summarise(store, summaries.Window((today - 400) * DAY_S, DAY_S, 402)).whole.count()
