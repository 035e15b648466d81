"""Caches the drawn parts of the dashboard, so that many viewers cost little more than one."""

from __future__ import annotations

import asyncio
import hashlib
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from .rendering import guarded, render

FRESH_S = 0.95
"""A drawing is always reused for this long, which is just under the time between a viewer's polls."""
WAIT_S = 2.0
_IDLE_FRESH_S = 5
_LONGEST_FRESH_S = 60
_CPU_SHARE = 0.01
_IN_VIEW_S = 3
_MAX_ENTRIES = 64
_MAX_PENDING = 8


class Drawing(NamedTuple):
    html: str
    version: str
    """A hash of the HTML. A viewer who already has this version is not sent it again."""
    made_at: float
    cpu_s: float

    @classmethod
    def make(cls, draw: Callable[[], str]) -> Drawing:
        made_at, cpu_s = time.monotonic(), time.thread_time()
        html = str(guarded(draw)).encode(errors="replace")
        version = hashlib.sha256(html).hexdigest()[:12]
        return cls(html.decode(), version, made_at, time.thread_time() - cpu_s)

    @classmethod
    def from_template(cls, template: str, **values: object) -> Drawing:
        return cls.make(lambda: render(template, **values))


class QuickCache:
    """Holds parts that read neither a disk nor a GPU, and so can be drawn on the server's event loop."""

    def __init__(self) -> None:
        self._drawings: dict[Hashable, Drawing] = {}

    def get(self, key: Hashable, draw: Callable[[], str]) -> Drawing:
        drawing = self._drawings.get(key)
        if drawing is None or time.monotonic() >= drawing.made_at + FRESH_S:
            drawing = self._drawings[key] = Drawing.make(draw)
        return drawing

    def clear(self) -> None:
        self._drawings.clear()


@dataclass
class Entry:
    future: Future[Drawing]
    began_at: float
    asked_at: float
    revision: int | None
    previous: Drawing | None


class ThreadedCache:
    """Holds parts that may wait for a disk or a GPU driver. If one of those hangs, only one thread waits.

    The thread is the cache's own. The app's calls can occupy all of Gradio's threads, just when the dashboard
    is needed most.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, Entry] = {}
        self._pending: set[Future[Drawing]] = set()
        self._thread = ThreadPoolExecutor(1, "gpu-dash-dashboard")

    def request(self, key: Hashable, draw: Callable[[], str], revision: int | None = None) -> Entry | None:
        """Begin a drawing, unless there is a fresh one. Pass the result to `wait_for`.

        `revision` is for a part that shows history: it must change whenever a call ends.
        """
        now, entry = time.monotonic(), self._entries.get(key)
        if entry is not None:
            is_due = entry.future.done() and now >= entry.began_at + self._fresh_s(entry, revision)
            entry.asked_at = now  # `_fresh_s` needs the previous value.
            if not is_due:
                return entry
        if len(self._pending) >= _MAX_PENDING:
            return None
        return self._begin(key, draw, revision, None if entry is None else entry.future.result())

    def clear(self) -> None:
        self._entries.clear()

    def _begin(
        self, key: Hashable, draw: Callable[[], str], revision: int | None, previous: Drawing | None
    ) -> Entry:
        if key not in self._entries and len(self._entries) >= _MAX_ENTRIES:
            del self._entries[min(self._entries, key=lambda each: self._entries[each].asked_at)]
        now, future = time.monotonic(), self._thread.submit(Drawing.make, draw)
        self._pending.add(future)
        future.add_done_callback(self._pending.discard)
        entry = self._entries[key] = Entry(future, now, now, revision, previous)
        return entry

    def _fresh_s(self, entry: Entry, revision: int | None) -> float:
        """Return how long a finished drawing is reused.

        The pages of history that are in view share a budget of CPU time. So a costly page is drawn less
        often, and so is each page when viewers have many different ones open. A page that nobody had in
        view is drawn again as soon as someone opens it.
        """
        now = time.monotonic()
        if revision is None or now - entry.asked_at >= _IN_VIEW_S:
            return FRESH_S
        in_view = sum(now - each.asked_at < _IN_VIEW_S for each in self._entries.values())
        # One slow drawing does not make a page costly. The first one also compiles the page's templates.
        cpu_s = min(entry.future.result().cpu_s, 0 if entry.previous is None else entry.previous.cpu_s)
        fresh_s = min(_LONGEST_FRESH_S, in_view * max(FRESH_S, cpu_s / _CPU_SHARE))
        return max(fresh_s, _IDLE_FRESH_S) if revision == entry.revision else fresh_s


async def wait_for(entry: Entry | None) -> Drawing | None:
    """Return a requested drawing. If it takes over `WAIT_S`, return a recent one, or else `None`."""
    if entry is None:
        return None
    now = time.monotonic()
    if not entry.future.done() and (left_s := entry.began_at + WAIT_S - now) > 0:
        await asyncio.wait([asyncio.wrap_future(entry.future)], timeout=left_s)
    if entry.future.done():
        return entry.future.result()
    is_recent = entry.previous is not None and now < entry.previous.made_at + _IDLE_FRESH_S + 2 * WAIT_S
    return entry.previous if is_recent else None
