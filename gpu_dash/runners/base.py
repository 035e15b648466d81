"""What every runner does."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

from ..core import failures
from ..core.call import Call, CallResult
from ..core.failures import Failure
from ..core.signature import Args, Kwargs
from . import thread_pool


class Start(NamedTuple):
    """How a call's work begins once it is admitted."""

    elsewhere: Callable[[], None]
    """Is called on any thread, and must not block."""
    here: Callable[[], None] | None = None
    """If given, does the whole work on the caller's thread, when the call did not have to wait."""


class Refused(Exception):
    """The call cannot even be started."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Job(NamedTuple):
    call: Call
    args: Args
    kwargs: Kwargs
    duration_s: int | None
    finish: Callable[[Call, CallResult], Callable[[], object]]
    """Gives the call's room back, and returns the step that wakes its caller."""

    def on_a_thread(self, work: Callable[[], CallResult]) -> Start:
        return Start(partial(thread_pool.submit, lambda: self.finish(self.call, _result_of(work))))

    def here_if_possible(self, work: Callable[[], CallResult]) -> Start:
        """For work that only waits, and ends soon after its call is stopped. It saves two hand-offs."""

        def here() -> None:
            try:
                result = _result_of(work, Exception)
            except BaseException:
                self.call.cancel("its caller was interrupted")
                self.finish(self.call, CallResult())
                raise
            self.finish(self.call, result)()

        return Start(self.on_a_thread(work).elsewhere, here)


def _result_of(work: Callable[[], CallResult], caught: type[BaseException] = BaseException) -> CallResult:
    """Do the work. An error in the runner itself ends the call too, or its caller would wait for ever."""
    try:
        return work()
    except caught as error:
        return CallResult(failures.raised(error), error=error)


class Runner(Protocol):
    def prepare(self, job: Job) -> Start:
        """On the caller's thread, take what the call needs from there, and return what starts its work.

        The work emits a stream's items, stops when the call is settled, and finishes the job when it has
        really ended.
        """
