"""Defines `Profiler`, which builds one call's profile where the function runs.

Nothing here may fail a call. After a fault, the call goes on without its profiler.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from types import FrameType
from typing import ParamSpec, TypeVar

from ..compat import gc_internals, output_streams, threading_internals
from ..core import clock
from ..core.call_state import Status
from ..core.failures import Failure
from ..core.profile import Frame, Profile, Vram
from . import sampler, threads, timeline, vram
from .output import Output
from .stack_times import StackTimes
from .stacks import Site, StackTable

P = ParamSpec("P")
T = TypeVar("T")

_FIRST_SAMPLE_S = 0.002
"""A call gets no sample before this. One sample of so short a call would cost more than it tells."""
_SHARE_EVERY_S = 0.15
_SHARE_PAUSE_FACTOR = 300
"""A worker waits this many times as long as it took to share its profile, before it shares it again."""

log = logging.getLogger("gpu_dash")


def _never_raises(method: Callable[P, T]) -> Callable[P, T | None]:
    @functools.wraps(method)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return method(*args, **kwargs)
        except Exception as error:
            vars(args[0])["_is_over"] = True
            if type(error) not in _logged_errors:
                _logged_errors.add(type(error))
                log.warning("A call goes on without its profile, as profiling failed.", exc_info=True)
            return None

    return guarded


_logged_errors: set[type] = set()


class Profiler:
    """Samples one call, times its phases and keeps its output. The call's status carries the results."""

    # Most calls that end before their first sample never set these, and so do not pay for them.
    _is_over = False
    _profile: Profile | None = None
    _vram: vram.VramProfiler | None = None
    _noted_stacks: Sequence[tuple[Site, ...]] = ()
    _used_cpu_s = math.inf
    _shared_at = -math.inf
    _sharing_s = 0.0
    _shared_line: Frame | None = None

    def __init__(
        self, status: Status, running_frames: Callable[[], list[FrameType]], cpu_s: Callable[[], float | None]
    ) -> None:
        """`running_frames` and `cpu_s` give the stack and the CPU time of the call's own thread."""
        self.threads = threads.CallThreads(running_frames, cpu_s)
        self._status = status
        self._lock = threading.RLock()

    @_never_raises
    def begin(self, on_gpu: vram.Watched | None, block: FrameType | None) -> None:
        """Start profiling, on the call's own thread. `block` is the frame of a `with` block."""
        self.threads.suspendable = block
        self._outer = output_streams.listener.get()
        output_streams.listener.set(self)
        output_streams.listen()
        _install_hooks()
        if on_gpu is not None:
            self._vram = vram.VramProfiler(on_gpu, self._age_s, self._line_of_helpers)
        sampler.add(self)

    @_never_raises
    def end(self) -> None:
        """Complete the profile and share it. The status must have the call's last memory reading."""
        sampler.remove(self)
        if output_streams.listener.get() is self:
            output_streams.listener.set(self._outer)
        try:
            if self._vram is not None:
                self._set_vram(self._vram.end(self._status.kept_mb))
            with self._lock:
                if (self._profile is not None or self._noted_stacks) and not self._is_over:
                    self._complete(self._started_profile())
                self._is_over = True
        finally:
            # A thread that outlives the call keeps this object, which must not keep the call's memory.
            self.threads, self._vram = _NO_THREADS, None

    def _complete(self, profile: Profile) -> None:
        age_s = self._age_s()
        if self._noted_stacks:
            self._times.add_sample(
                [*map(self._table.find, self._noted_stacks)], age_s, sampler.SHORTEST_PAUSE_S
            )
        self._times.end(age_s)
        self._count_phases_and_memory(age_s)
        self._status.share_profile(profile)

    # Time

    @_never_raises
    def note_stacks(self) -> None:
        if not self._status.stopping:
            self._noted_stacks = self.threads.working_stacks()

    @_never_raises
    def sample(self, pause_s: float) -> sampler.Sampled | None:
        if self._is_over or clock.now() - (self._status.started_at or 0) < _FIRST_SAMPLE_S:
            return None
        noted, self._noted_stacks = self._noted_stacks, ()
        stacks = noted or self.threads.working_stacks()
        age_s, is_stopping, profile = self._age_s(), self._status.stopping, self._started_profile()
        found = [*map(self._table.find, stacks)]
        with self._lock:
            if self._is_over:
                return None
            if found:
                profile.last_line = found[0][1]
                if noted or not is_stopping:
                    self._times.add_sample(found, age_s, pause_s)
            self._count_phases_and_memory(age_s)
            waited_s = time.monotonic() - self._shared_at
            if waited_s >= _SHARE_PAUSE_FACTOR * self._sharing_s and (
                waited_s >= _SHARE_EVERY_S or profile.last_line != self._shared_line
            ):
                self._share(profile)
        if is_stopping:  # It is sampled only to show the line that it is stuck on.
            return sampler.Sampled(sampler.LONGEST_PAUSE_S, 0, False)
        earlier_cpu_s, self._used_cpu_s = self._used_cpu_s, self.threads.own_cpu_s() or 0
        return sampler.Sampled(
            self._times.next_pause_s(age_s), len(found), self._used_cpu_s - earlier_cpu_s > sampler.LATE_S
        )

    def _age_s(self) -> float:
        """Return how long the call has run. The count stops when the call fails or is cancelled."""
        status = self._status
        ended_at = min(filter(None, (status.failed_at, status.cancelled_at, status.ended_at, clock.now())))
        return max(0.0, ended_at - (status.started_at or ended_at))

    def _count_phases_and_memory(self, age_s: float) -> None:
        if self._status.stopping:
            self._started_profile().stopped_s = round(age_s, 4)
        self._named_phases.count_until(age_s)
        if (used_mb := self._status.used_mb) is not None:
            self._curve.add(age_s, used_mb, self._status.peak_mb or 0)

    def _started_profile(self) -> Profile:
        with self._lock:
            if self._profile is None:
                profile = Profile()
                self._table, self._times = StackTable(profile), StackTimes(profile)
                self._named_phases, self._curve = timeline.NamedPhases(profile), timeline.MemoryCurve(profile)
                self._profile = profile
            return self._profile

    def _share(self, profile: Profile) -> None:
        """Pass the profile to the caller's side, which then has it even if this worker is killed."""
        began_s = time.thread_time()
        self._status.share_profile(profile)
        self._sharing_s = time.thread_time() - began_s
        self._shared_at, self._shared_line = time.monotonic(), profile.last_line

    def _line_of_helpers(self) -> Frame | None:
        """Return the app's line that started a helper thread, for a thread that runs only library code."""
        origin = next(iter(self.threads.helpers.copy().values()), None)
        return None if origin is None else StackTable(Profile()).find(origin)[1]

    # The app's own phases

    @_never_raises
    def change_phase(self, name: str, change: int) -> None:
        """Enter a phase, if `change` is 1, or leave it, if it is -1."""
        with self._lock:
            if not self._is_over:
                self._started_profile()
                self._named_phases.change(name, change, self._age_s())

    # Memory

    @_never_raises
    def on_memory_reading(self, is_over_limit: bool) -> None:
        if (on_gpu := self._vram) is not None and not self._is_over and not self._status.stopping:
            self._set_vram(on_gpu.on_reading(self._status.used_mb or 0, is_over_limit))

    def with_memory_cause(self, failure: Failure) -> Failure:
        """Return the failure with its cause if the call ran out of VRAM, and note what holds the memory."""
        if self._vram is None or not self._vram.is_to_blame(failure):
            return failure
        return failure._replace(cause=self._explain_memory(self._vram, failure))

    @_never_raises
    def _explain_memory(self, on_gpu: vram.VramProfiler, failure: Failure) -> str | None:
        if self._status.stopping:
            return None
        found, cause = on_gpu.at_failure(
            is_own_limit=(failure.outcome, failure.subtype) == ("memory_limit", None)
        )
        self._set_vram(found)
        return cause

    def _set_vram(self, found: Vram | None) -> None:
        if found is not None:
            with self._lock:
                profile = self._started_profile()
                if profile.vram is None or not profile.vram.is_at_failure:
                    profile.vram = found
                    self._share(profile)

    # Output

    @_never_raises
    def on_output(self, text: str) -> None:
        if self._is_over:
            return
        output = vars(self).get("_output") or vars(self).setdefault("_output", Output())
        with output.lock:
            self._status.share_output(output.add(text))


_NO_THREADS = threads.CallThreads(list, float)


@functools.cache
def _install_hooks() -> None:
    threading_internals.add_start_hook(_follow_new_thread)
    threading_internals.wrap_pool_tasks(_as_helper)
    gc_internals.after_collect(sampler.catch_up)


def follow(suspendable: object) -> None:
    """Tell the current call's profiler of its generator or coroutine, which leaves the stack as it pauses."""
    if (profiler := _current_profiler()) is not None:
        profiler.threads.suspendable = suspendable


def _current_profiler() -> Profiler | None:
    profiler = output_streams.listener.get()
    return profiler if isinstance(profiler, Profiler) and not profiler._is_over else None


def _follow_new_thread(thread: threading.Thread) -> None:
    if _current_profiler() is not None and not threading_internals.serves_other_calls(thread):
        threading_internals.wrap_run(thread, _as_helper(lambda run: run(), is_whole_thread=True))


def _as_helper(function: Callable[..., T], is_whole_thread: bool = False) -> Callable[..., T]:
    """Return a version of `function` that counts toward the current call, on whatever thread it runs."""
    if (profiler := _current_profiler()) is not None:
        with contextlib.suppress(Exception):
            origin = threads.without_library_calls(profiler.threads.current_stack())
            return functools.partial(_run_helper, profiler, origin, is_whole_thread, function)
    return function


def _run_helper(
    profiler: Profiler,
    origin: tuple[Site, ...],
    is_whole_thread: bool,
    function: Callable[..., T],
    /,
    *args: object,
    **kwargs: object,
) -> T:
    helpers, thread_id = profiler.threads.helpers, threading.get_ident()
    helpers[thread_id] = origin
    output_streams.listener.set(profiler)
    vram.current.set(profiler._vram)
    try:
        return function(*args, **kwargs)
    finally:
        helpers.pop(thread_id, None)
        vram.current.set(None)
        if not is_whole_thread:  # A thread prints its uncaught exception after this.
            output_streams.listener.set(None)
