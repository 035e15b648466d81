"""A dictionary of bounded size, for what the history keeps in memory about the latest calls."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Latest(Generic[T]):
    """Holds the values of the last `size` keys that were put. No method takes a lock."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._values: OrderedDict[Hashable, T] = OrderedDict()

    def put(self, key: Hashable, value: T) -> None:
        self._values.pop(key, None)
        self._values[key] = value
        if len(self._values) > self._size:
            with contextlib.suppress(KeyError):
                self._values.popitem(last=False)

    def get(self, key: Hashable) -> T | None:
        return self._values.get(key)
