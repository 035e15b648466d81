"""A decorated function: its options, its runner, and the steps that prepare and queue each call."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable

from ..compat import gradio_queue, spaces_internals
from ..config import options
from ..config.options import Options
from ..config.origins import Origins
from ..config.per_function import MAX_NAME
from ..config.settings import Settings
from ..core import clock
from ..core.call import Call, CallResult
from ..core.call_state import CallSpec, ReservationPlan, Status
from ..core.context import GPUContext, enclosing_context
from ..core.signature import Args, Kwargs, UserFunction
from ..core.text import clip
from ..durations import features
from ..errors import SettingsError
from ..history.details import input_files
from ..limits import torch_state, watchdog
from ..runners import fallback
from ..runners.base import Job, Refused, Runner
from ..runners.process import ProcessRunner
from ..runners.thread import ThreadRunner
from ..runners.zerogpu import ZeroGPURunner
from ..scheduling.dispatcher import FALLBACK_POOL
from .engine import Engine
from .lifecycle import Attempt, Lifecycle
from .queue_watch import Handler
from .reservations import Reservations

log = logging.getLogger("gpu_dash")


class DecoratedFunction:
    """Holds one decorated function's options and runner, and submits its calls."""

    def __init__(self, function: UserFunction, given: Options, engine: Engine) -> None:
        self.function = function
        self._name = clip((given.name or function.name)[:MAX_NAME])
        self._given, self._options = given, given.with_overrides(engine.settings, self._name)
        self._engine = engine
        self.check(engine.settings)
        for option, index in (("device", given.device), ("device_id", engine.settings.device_id)):
            if isinstance(index, int):
                engine.gpu(index, option)  # Raise for a missing GPU now, and not at each call.
        self._check = None if given.check is None else self._wrap_option("check", given.check)
        self._fallback = (
            None
            if given.fallback is None
            else self._fallback_runner(self._wrap_option("fallback", given.fallback))
        )
        self._runner = self._choose_runner()
        self.adopt_settings()

    def check(self, settings: Settings) -> None:
        """Raise SettingsError if the function's memory limit is not allowed under `settings`."""
        given = self._given.with_overrides(settings, self._name)
        options.check_ceiling(f"{self._name}: memory_mb", given.memory_mb, given.priority, settings)
        # Each pair is the function's memory limit and the process's budget.
        new_mb = given.limit_mb(settings) or 0, settings._budget_mb() or math.inf
        old_mb = (
            self._options.limit_mb(self._engine.settings) or 0,
            self._engine.settings._budget_mb() or math.inf,
        )
        if new_mb != old_mb and new_mb[0] > new_mb[1] and self._engine.gpus:
            raise SettingsError(
                f"{self._name} reserves {new_mb[0]:g} MB, which is more than max_memory_gb allows."
            )

    def adopt_settings(self) -> None:
        """Compute the function's limits from the engine's current settings, and register the function."""
        engine, settings = self._engine, self._engine.settings
        self._options = given = self._given.with_overrides(settings, self._name)
        origins = Origins(self._name, self._given, settings)
        self._reservations = Reservations(self._name, self.function, given, origins, engine)
        self._spec = CallSpec(
            self._name,
            given.priority,
            "",
            given.limit_s(settings, given.fixed_s),
            given.limit_mb(settings),
            time_advice=origins.time_advice(given.fixed_s),
            memory_advice=origins.memory_advice(),
            duration_advice=origins.duration_advice(),
            tuning=settings._tuning(engine.on_zerogpu),
            in_verdict=given.in_verdict,
        )
        torch_state.import_torch_for_precision(self._spec.tuning)
        self._settings = settings
        self._register()

    def _register(self) -> None:
        self._engine.registry.add(self._spec, self._given, self)

    def register_wrapper(self, wrapper: Callable[..., object]) -> None:
        """Note the callable that the app will give to Gradio, so that its events get this function's name."""
        if not self._engine.settings.disable:
            self._engine.queue_watch.add_function(wrapper, Handler(self._name, self._given.priority))

    def plan(self) -> ReservationPlan:
        return self._reservations.plan()

    def _current_spec(self) -> CallSpec:
        engine, device = self._engine, self._given.device
        if self._settings is not engine.settings:
            self.adopt_settings()
        if not self._spec.device:  # The device is chosen at the first call, not at decoration.
            is_placed = device == "auto" and bool(engine.gpus) and not engine.on_zerogpu
            name = engine.gpu(device, "device") if isinstance(device, int) else engine.default_device
            self._spec = self._spec._replace(device=name, is_placed=is_placed)
        return self._spec

    def _choose_runner(self) -> Runner:
        if self._engine.on_zerogpu:
            return ZeroGPURunner(self.function, self._options.size)
        if self._options.isolate and not self._engine.settings.disable:
            return ProcessRunner(self.function)
        if self.function.is_async:
            # Only async functions need the slow import of asyncio.
            from ..runners.async_task import AsyncTaskRunner

            return AsyncTaskRunner(self.function)
        return ThreadRunner(self.function)

    def _wrap_option(self, option: str, target: Callable[..., object]) -> UserFunction:
        """Wrap a `check` or `fallback`, and raise now if it cannot take the function's arguments.

        Without this test, a `check` with the wrong signature would reject every call, and that would look
        like bad input from visitors.
        """
        if not self.function.accepts_same_argument_count(wrapped := UserFunction(target)):
            raise SettingsError(
                f"{option} must take the same arguments as {self._name}, with `self` if that is a method."
            )
        return wrapped

    def _fallback_runner(self, function: UserFunction) -> Runner:
        if function.streams and not self.function.streams:
            raise SettingsError(f"fallback must return a result, as {self._name} does, and not yield.")
        return fallback.FallbackRunner(function, self.function.streams)

    def inline_context(self, args: Args, kwargs: Kwargs) -> GPUContext | None:
        """Return a context if this call should run inline, with no queue, limits or record of its own.

        A call runs inline in three cases: inside another call, inside a `spaces.GPU` worker, and off ZeroGPU
        when the setting `disable` is on. The user's `check` function for an inline call runs here.
        """
        engine, context = self._engine, enclosing_context()
        if context is None and (
            spaces_internals.in_worker() if engine.on_zerogpu else engine.settings.disable
        ):
            spec = self._spec._replace(device="cuda:0") if engine.on_zerogpu else self._current_spec()
            if spec.is_placed:
                spec = spec._replace(device=engine.emptiest_gpu())
            status = Status()
            status.started_at = clock.now()
            context = GPUContext(spec._replace(time_limit=math.inf, memory_mb=None), status)
        if context is not None and self._check is not None:
            self._check.bind(args, kwargs, None)()
        return context

    def open(self) -> Call:
        return self._engine.open(self._current_spec())

    def submit(self, call: Call, args: Args, kwargs: Kwargs) -> None:
        """Start the call, or set a result that says why it cannot start. The caller then waits as usual."""
        lifecycle = Lifecycle(self._engine, call)
        try:
            if self._check is not None:
                self._check.bind(args, kwargs, None)()
        except Exception as error:
            self._note_inputs(call, args, kwargs, will_run=False)
            lifecycle.end(CallResult.from_error(error, "rejected"))
            return
        event = gradio_queue.current_event()
        if event is not None:
            self._cancel_on_stop(call, event)
        if call.has_result:
            lifecycle.end(CallResult())
            return
        try:
            queue_size = None if event is None else gradio_queue.queue_size()
            if event is not None:
                self._engine.on_serving(queue_size)
            duration_s = self._reservations.choose(call, args, kwargs, queue_size)
            self._note_inputs(call, args, kwargs, will_run=True)
            first, on_cpu = self._attempts(Job(call, args, kwargs, duration_s, lifecycle.on_work_ended))
        except Refused as refusal:
            lifecycle.end(CallResult(refusal.failure))
        except Exception as error:
            lifecycle.end(CallResult.from_error(error))
        else:
            lifecycle.begin(first, on_cpu)

    def _note_inputs(self, call: Call, args: Args, kwargs: Kwargs, will_run: bool) -> None:
        """Note as much about the arguments as the setting `store_inputs` asks for. This never raises."""
        settings = self._engine.settings
        if settings.store_inputs == "none" or settings.disable:
            return
        try:
            if call.details.figures is None:  # `duration="auto"` may have set them.
                named = self.function.arguments_with_defaults(args, kwargs)
                call.details.figures = features.to_json(features.extract(named)) if named else "{}"
            if settings.store_inputs == "failed" and will_run:
                call.inputs = input_files.copy_arguments(self.function, args, kwargs)
        except Exception:
            log.debug("The arguments of a call could not be noted.", exc_info=True)

    def _attempts(self, job: Job) -> tuple[Attempt, Attempt | None]:
        """Prepare the function's own work, and the work of its CPU `fallback` if it has one."""
        spec, wait_s = job.call.spec, self._engine.settings.max_wait_s
        on_cpu = None
        if self._fallback is not None:
            on_cpu = Attempt(self._fallback.prepare(job), FALLBACK_POOL, wait_s, restarts_wait=True)
        pool = None if spec.is_placed else spec.device
        in_worker = isinstance(self._runner, ProcessRunner)
        return Attempt(self._runner.prepare(job), pool, wait_s, test_gpu=not in_worker), on_cpu

    def _cancel_on_stop(self, call: Call, event: gradio_queue.Event) -> None:
        """Cancel the call when its visitor presses Stop or, with `stop_on_disconnect`, leaves.

        This has to poll, because Gradio does not tell a plain function about Stop. It only stops waiting for
        the function's thread.
        """

        def check(now: float) -> float:
            if event.was_stopped():
                call.cancel("the visitor stopped it")
            elif self._engine.settings.stop_on_disconnect and event.is_disconnected():
                call.cancel("the visitor left")
            if call.has_result:
                watchdog.unwatch(check)
            return 0 if call.has_result else math.inf

        check(0)
        watchdog.watch(check)
