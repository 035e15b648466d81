"""What every runner does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from ..calls import Call, Ending
from ..failures import Failure
from ..functions import Args, Kwargs


class Refused(Exception):
    """The call cannot even be started."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Runner(Protocol):
    def prepare(self, call: Call, args: Args, kwargs: Kwargs, duration_s: int | None) -> Callable[[], Ending]:
        """On the caller's thread, take what the call needs from there, and return its work.

        The work runs on a pooled thread once the call is admitted. It emits a stream's items, stops when
        the call is cancelled, never raises, and returns only when the function has really ended.
        """
