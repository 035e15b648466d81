"""The interface of a runner, which takes a call to the thread, task or process where its function runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

from ..core.call import Call, CallResult
from ..core.failures import Failure
from ..core.signature import Args, Kwargs
from . import thread_pool


class Job(NamedTuple):
    """The call and arguments that a runner is given."""

    call: Call
    args: Args
    kwargs: Kwargs
    duration_s: int | None
    on_end: Callable[[CallResult], None]
    """The runner calls this when the work has really ended, to free the call's slot and memory."""


class Work(Protocol):
    """A call that a runner has prepared, and that can start once it is admitted."""

    def start(self, may_block: bool) -> None:
        """Start the work of an admitted call. `may_block` means that this thread is the caller's.

        The caller waits anyway, so the work may block its thread. The work emits a stream's items, stops when
        the call has a result, and then calls `Job.on_end`.
        """


class Runner(Protocol):
    def prepare(self, job: Job) -> Work:
        """On the caller's thread, collect what the work needs from that thread. May raise `Refused`."""


class Refused(Exception):
    """The call cannot be started, for example because an argument cannot be pickled."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class BlockingWork(NamedTuple):
    """Work that is one blocking function. It runs on a pooled thread."""

    job: Job
    run: Callable[[], CallResult]
    can_use_caller: bool = False
    """Whether `run` may use the caller's thread, which saves a thread switch.

    Set this only if `run` just waits, and returns soon after a stop.
    """

    def start(self, may_block: bool) -> None:
        if not (may_block and self.can_use_caller):
            thread_pool.submit(self._run_safely, self.job.on_end)
            return
        try:
            result = self._run_safely(Exception)
        except BaseException:
            self.job.call.cancel("its caller was interrupted")
            self.job.on_end(CallResult())
            raise
        self.job.on_end(result)

    def _run_safely(self, caught: type[BaseException] = BaseException) -> CallResult:
        """Call `run`, and turn an error in the runner into the call's result.

        Without a result, the caller would wait for ever.
        """
        try:
            return self.run()
        except caught as error:
            return CallResult.from_error(error)
