"""Stops one call when the container is almost out of RAM, before Linux kills the whole app.

There is no way to tell which call uses the RAM, so the call to stop is a guess: the newest call of the lowest
priority. No other limit stops a call on a guess.
"""

from __future__ import annotations

import math
import weakref
from typing import Protocol

from ..core import failures
from ..core.call import Call
from ..core.records import PRIORITIES
from ..devices import cgroups
from ..devices.base import MB
from ..devices.ram_meter import FASTEST_MB_PER_S
from . import watchdog

_MARGIN = 0.1
"""A call is stopped when less than this fraction of the container's RAM limit is free.

The margin is never more than `_MAX_MARGIN_BYTES`.
"""
_MAX_MARGIN_BYTES = 1024 * MB


class _HasCalls(Protocol):
    def calls(self) -> list[Call]: ...


class _ContainerGuard:
    """Watches the container's free RAM while calls run. Only the memory watchdog's thread calls `check`."""

    def __init__(self) -> None:
        self.groups: list[cgroups.Group] | None = None
        self._best_free: dict[cgroups.Group, int] = {}
        self._stopped: tuple[Call, int] | None = None

    def check(self, now: float) -> float:
        """Stop a call if RAM is low. Return the seconds until the next check is needed."""
        # Unwatch first, so that a call which arrives during this check is not missed.
        watchdog.meters.unwatch(self.check)
        calls = [call for ref in list(_sources) if (source := ref()) for call in source.calls()]
        if self.groups is None:
            self.groups = cgroups.find_limits()
        if not calls or not self.groups:
            self._best_free, self._stopped = {}, None
            return math.inf
        watchdog.meters.watch(self.check)
        if self._stopped is not None and self._stopped[0].released:
            # Check this before reading the free RAM. An earlier reading could still count the released call's
            # RAM.
            self._stopped = None
        spare = math.inf
        for group in self.groups:
            margin = int(min(group.limit * _MARGIN, _MAX_MARGIN_BYTES))
            free = group.free(exact_below=2 * margin)
            # An app that is near its limit even when idle must still run calls, so a call is stopped only if
            # free RAM is also below half of the highest reading.
            best = self._best_free[group] = max(free, self._best_free.get(group, 0))
            if free < min(margin, best / 2):
                self._stop_one(calls, group.limit, free)
            spare = min(spare, free - margin)
        return spare / MB / FASTEST_MB_PER_S / len(calls)

    def _stop_one(self, calls: list[Call], limit: int, free: int) -> None:
        if self._stopped is not None:
            _, free_then = self._stopped
            if free >= free_then / 2:
                return  # The call that was stopped earlier is still freeing its memory.
        running = [call for call in calls if call.display_state == "running" and call.status.ended_at is None]
        if running:
            call = max(running, key=lambda call: (PRIORITIES.index(call.spec.priority), call.made_at))
            if call.stop_at_once(failures.container_full(call.spec.name, limit / MB, free / MB)):
                self._stopped = call, free


_guard = _ContainerGuard()
_sources: set[weakref.ref[_HasCalls]] = set()


def include(source: _HasCalls) -> None:
    """Add a manager's calls to those that may be stopped. All managers' calls compete for the same RAM."""
    _sources.add(weakref.ref(source, _sources.discard))


def wake() -> None:
    """Start watching the container's RAM, if it has a limit. Call this whenever a call is admitted."""
    if _guard.groups != []:
        watchdog.meters.watch(_guard.check)


def reset_after_fork() -> None:
    global _guard
    _guard = _ContainerGuard()
    _sources.clear()
