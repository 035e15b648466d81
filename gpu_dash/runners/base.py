"""What every runner does."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

from ..calls import Call, Ending
from ..failures import Failure
from ..functions import Args, Kwargs
from . import pool

Start = Callable[[], None]


class Refused(Exception):
    """The call cannot even be started."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Job(NamedTuple):
    call: Call
    args: Args
    kwargs: Kwargs
    duration_s: int | None
    finish: Callable[[Call, Ending], Callable[[], object]]
    """Gives the call's room back, and returns the step that wakes its caller."""

    def on_a_thread(self, work: Callable[[], Ending]) -> Start:
        return partial(pool.submit, lambda: self.finish(self.call, work()))


class Runner(Protocol):
    def prepare(self, job: Job) -> Start:
        """On the caller's thread, take what the call needs from there, and return what starts its work.

        That is called once the call is admitted, from any thread, and must not block. The work emits a
        stream's items, stops when the call is settled, and finishes the job when it has really ended.
        """
