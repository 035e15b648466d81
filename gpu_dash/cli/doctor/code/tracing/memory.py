"""Changes the slots of objects in a way that can be undone, to try both sides of a branch."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from .values import ANY_KEY, UNKNOWN, Collection, Object, Slot, Value, join, next_serial

MAX_STEPS = 500_000
_MAX_CPU_S = 6
"""Steps differ in cost, so the time to parse and trace an app has a limit too."""
_STEPS_BETWEEN_CHECKS = 200

T = TypeVar("T")
Changes = dict[Slot, Value]


class TooManySteps(Exception):
    """The trace has reached its limit of steps or of time."""


class Memory:
    def __init__(self, parse_s: float) -> None:
        self._steps = self._next_check = 0
        self._deadline = time.thread_time() + _MAX_CPU_S - parse_s
        self._old_values: dict[Slot, Value | None] = {}
        self._first_new_serial = 0

    def spend(self, steps: int = 1) -> None:
        """Count work that the tracer has done, and raise TooManySteps at a limit."""
        self._steps += steps
        if self._steps >= self._next_check:
            self._next_check = self._steps + _STEPS_BETWEEN_CHECKS
            if self._steps > MAX_STEPS or time.thread_time() > self._deadline:
                raise TooManySteps

    def write(self, target: Object, key: Hashable, value: Value) -> None:
        self.spend()
        if target.serial < self._first_new_serial:
            self._old_values.setdefault((target, key), target.slots.get(key))
        target.slots[key] = value

    def attempt(self, action: Callable[[], T]) -> tuple[T, Changes]:
        """Run `action`, then undo and return its changes to the objects that existed before it."""
        outer = self._old_values, self._first_new_serial
        self._old_values, self._first_new_serial = {}, next_serial()
        result, changes = action(), {}
        for (target, key), old in self._old_values.items():
            changes[target, key] = target.slots[key]
            if old is None:
                del target.slots[key]
            else:
                target.slots[key] = old
        self._old_values, self._first_new_serial = outer
        return result, changes

    def merge(self, branches: Sequence[Changes], condition: Value = UNKNOWN) -> None:
        """Apply the changes of several attempts, of which exactly one really happened."""
        for target, key in dict.fromkeys(slot for changes in branches for slot in changes):
            self.spend(len(branches))
            values = [changes.get((target, key), target.slots.get(key)) for changes in branches]
            self.write(target, key, join(filter(None, values), condition))
            if None in values and isinstance(target, Collection) and ANY_KEY not in target.slots:
                self.write(target, ANY_KEY, UNKNOWN)  # Its keys are no longer known.
