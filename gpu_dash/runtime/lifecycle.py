"""Moves one call through its states: admission, a retry on another GPU, the CPU fallback, and release.

    NEW --> PLACING --> QUEUED --> ADMITTED --> RELEASED

A call goes through PLACING only if gpu_dash chooses its GPU. If the chosen GPU cannot be used, it goes back
to PLACING. If it gets no GPU and has a fallback, it goes back to QUEUED, for the CPU. It can be RELEASED from
any state.

The dispatcher, which keeps the queue, and the runners only report what happened, through the `on_…` methods.
Every decision about the call's next step is made here.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable
from typing import NamedTuple

from ..core import clock, failures
from ..core.call import Call, CallResult, State
from ..core.failures import Failure
from ..emulator import lacks
from ..limits import container_ram
from ..runners import fallback, thread_pool
from ..runners.base import Work
from ..scheduling import placement
from .engine import Engine

log = logging.getLogger("gpu_dash")


class Attempt(NamedTuple):
    """One way to run a call: its own function on its first choice of device, or its CPU fallback."""

    work: Work
    pool: str | None
    """The device's queue to wait in, such as "cuda:0". `None` means the GPU with the most free memory."""
    wait_s: float
    """How long the call may wait for room, counted from when it was made."""
    restarts_wait: bool = False
    """Whether `wait_s` is counted from the start of this attempt instead."""
    test_gpu: bool = True
    """Whether this process tests a GPU that it picks, with an allocation. If not, the worker tests it."""


class Lifecycle:
    """Takes one call through its states. Its methods run on many threads, and only `begin` may block."""

    def __init__(self, engine: Engine, call: Call) -> None:
        self._engine = engine
        self._call = call
        self._attempt: Attempt | None = None
        self._fallback: Attempt | None = None
        self._failed_gpus: tuple[str, ...] = ()
        self._has_claim = False
        """Whether the call's reserved memory may have been announced to other processes, as a claim."""

    def begin(self, first: Attempt, fallback: Attempt | None = None) -> None:
        """Submit the call's first attempt. Call this on the caller's thread, where the work may then run."""
        self._fallback = fallback
        self._try(first)

    def end(self, result: CallResult) -> None:
        """Release the call, and give it this result unless it already has a result."""
        self._give_back_room()
        # An attempt's work refers to this object, and holds the arguments. Break that reference cycle, so
        # that the arguments are freed.
        self._attempt = self._fallback = None
        self._call.move_to(State.RELEASED)
        self._call.set_result(result)

    def abandon(self, why: str) -> None:
        """Cancel and release a call whose work is not running."""
        self.end(CallResult(failures.cancelled(self._call.spec.name, why)))

    def on_admitted(self, device: str, at_once: bool) -> None:
        """Start the work, now that the call has a slot and memory. `at_once` means it did not queue."""
        call, attempt = self._call, self._attempt
        if device != call.spec.device:
            call.spec = call.spec._replace(device=device)
        if attempt is None or not call.move_to(State.ADMITTED):
            self._give_back_room()
            return
        container_ram.wake()
        if attempt.pool is None:
            self._has_claim = True
            self._in_background(self._confirm_gpu, attempt)
            return
        try:
            attempt.work.start(may_block=at_once and call.fallback_reason is None)
        except Exception as error:  # For example, no thread could be started.
            self.end(CallResult.from_error(error))

    def on_refused(self, failure: Failure) -> None:
        """Run the CPU fallback, or fail the call, because the call got no slot or memory."""
        self._fall_back_or_end(CallResult(failure))

    def on_work_ended(self, result: CallResult) -> None:
        """Release the call, unless its function never ran and there is another way to run it."""
        failure, attempt = result.failure, self._attempt
        if failure is None or failure.outcome not in fallback.REASONS or failure.cause == lacks.CAUSE:
            self.end(result)
        elif failure.subtype == "gpu" and attempt is not None and not self._call.has_result:
            self._skip_gpu(failure)
            self._place_again(attempt)
        else:
            self._fall_back_or_end(result)

    def _try(self, attempt: Attempt) -> None:
        self._attempt = attempt
        if attempt.pool is not None:
            self._queue(attempt, (attempt.pool,))
        elif self._call.move_to(State.PLACING):
            self._in_background(self._queue_for_any_gpu, attempt)

    def _queue(self, attempt: Attempt, pools: tuple[str, ...]) -> None:
        if self._call.move_to(State.QUEUED):
            give_up_at = (clock.now() if attempt.restarts_wait else self._call.made_at) + attempt.wait_s
            self._engine.dispatcher.submit(self._call, self, pools, give_up_at, must_fit=attempt.pool is None)

    def _queue_for_any_gpu(self, attempt: Attempt) -> None:
        gpus = tuple(gpu for gpu in self._engine.placement.readable_gpus() if gpu not in self._failed_gpus)
        if gpus and not self._call.has_result:
            self._queue(attempt, gpus)
        else:
            self.on_refused(placement.no_usable_gpu(self._call.spec.name, self._failed_gpus))

    def _confirm_gpu(self, attempt: Attempt) -> None:
        """Start the work if no other process has taken the memory meanwhile, and the GPU can allocate."""
        call = self._call
        is_usable = self._engine.placement.still_fits(call) and not call.has_result
        if is_usable and attempt.test_gpu and (failure := placement.try_allocation(call)) is not None:
            self._skip_gpu(failure)
            is_usable = False
        if call.has_result:
            self.end(CallResult())
        elif is_usable:
            attempt.work.start(may_block=False)
        else:
            self._place_again(attempt)

    def _skip_gpu(self, failure: Failure) -> None:
        log.warning("%s", failure.message)
        self._failed_gpus += (self._call.spec.device,)

    def _place_again(self, attempt: Attempt) -> None:
        self._give_back_room()
        self._try(attempt)

    def _fall_back_or_end(self, refusal: CallResult) -> None:
        call = self._call
        attempt, self._fallback = self._fallback, None
        if attempt is None or refusal.failure is None or call.has_result:
            self.end(refusal)
            return
        self._give_back_room()
        call.fallback_reason = refusal.failure.outcome
        if (tuning := call.spec.tuning) is not None:  # Mixed precision is slower on most CPUs.
            call.spec = call.spec._replace(tuning=tuning._replace(mixed_precision=False))
        self._try(attempt)

    def _give_back_room(self) -> None:
        if self._call.state is not State.NEW:
            self._engine.dispatcher.release(self._call)
        if self._has_claim:
            self._has_claim = False
            with contextlib.suppress(RuntimeError):  # No thread can be started.
                self._engine.placement.share_claims_soon()

    def _in_background(self, step: Callable[[Attempt], None], attempt: Attempt) -> None:
        """Run a step that may wait for a disk or a GPU. If it fails, the call ends with its error."""

        def run() -> None:
            try:
                step(attempt)
            except Exception as error:
                self.end(CallResult.from_error(error))

        try:
            thread_pool.submit(run)
        except RuntimeError as error:  # No thread can be started.
            self.end(CallResult.from_error(error))
