"""Holds a manager's internal state: its devices, dispatcher and history. They are set up on first use."""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from ..compat import gradio_internals, gradio_queue, spaces_internals
from ..config import device_checks, per_function
from ..config.settings import DEFAULT_SLOTS, Settings
from ..core import environment, recording, visitors
from ..core.call import Call
from ..core.call_state import CallSpec
from ..core.failures import Failure
from ..core.records import CallDetails, CallRecord
from ..core.text import without_tokens
from ..devices import cuda, host, inventory
from ..devices.base import Reading
from ..durations.learner import Learner, LearnerRegistry
from ..errors import SettingsError
from ..history import History, Sample
from ..insights import advice, cures, health, known_errors
from ..insights.deploys import fingerprint
from ..insights.ended_calls import EndedCalls
from ..limits import container_ram
from ..scheduling.dispatcher import Dispatcher
from ..scheduling.placement import Placement
from . import shutdown
from .queue_watch import Handler, QueuedVisitor, QueueWatch
from .registry import FunctionRegistry

if TYPE_CHECKING:
    from ..insights.alerts.outbox import Outbox
    from .self_test.run import SelfTest

P = ParamSpec("P")
T = TypeVar("T")


class Engine:
    def __init__(self, settings: Settings, enable_gpu: bool) -> None:
        self.settings = settings
        self.on_zerogpu = enable_gpu and environment.is_zerogpu()
        self._enable_gpu = enable_gpu
        self.registry = FunctionRegistry()
        self.queue_size: int | None = None
        self.queue_watch = QueueWatch(_weakly(self._record_refusal))
        self.reset()
        shutdown.include(self, keeps_history=not settings.disable)

    def reset(self) -> None:
        """Start with no calls, locks or threads. A forked child process calls this again."""
        self._setup_lock = threading.Lock()
        self._dispatcher: Dispatcher | None = None
        self._gpus: tuple[str, ...] = ()
        self._count_lock = threading.Lock()
        self.total_requests = 0
        self._names: dict[str, str] = {}
        self._placement: Placement | None = None
        self._requests_sampled = 0
        self._announce_once = threading.Lock()
        self.learning = LearnerRegistry()
        self.ended_calls = EndedCalls()
        self._cure_log = cures.CureLog()
        self._start_once = threading.Lock()
        self.outbox: Outbox | None = None
        """Sends the alerts, once an app with a webhook has started."""
        self.self_test: SelfTest | None = None
        """The self-test that is running, or the last one."""
        self.history = History(
            self.settings, _weakly(self.samples), self.learning.catch_up, _weakly(self._count_refusal)
        )

    @property
    def max_concurrent(self) -> int | None:
        if self.settings.disable:
            return None
        return self.settings.max_concurrent or (None if self.on_zerogpu else DEFAULT_SLOTS)

    @property
    def dispatcher(self) -> Dispatcher:
        if self._dispatcher is None:
            with self._setup_lock:
                if self._dispatcher is None:
                    readings = self._read_devices([])
                    self._names = {reading.device: reading.name for reading in readings}
                    self._gpus = tuple(device for device in self._names if device != "cpu")
                    dispatcher = Dispatcher(list(self._names))
                    self.configure(dispatcher, readings)
                    self._dispatcher = dispatcher
                    if not self.settings.disable:
                        container_ram.include(dispatcher)
        return self._dispatcher

    def configure(self, dispatcher: Dispatcher, readings: list[Reading]) -> None:
        settings, slots = self.settings, self.max_concurrent
        budget_mb = None if settings.disable else settings._budget_mb()
        dispatcher.configure(
            slots or math.inf, slots or DEFAULT_SLOTS, settings.max_waiting, budget_mb or math.inf
        )
        self._measure(dispatcher, readings)

    def _measure(self, dispatcher: Dispatcher, readings: list[Reading]) -> None:
        # ZeroGPU gives each call a GPU of its own, so there is no GPU memory to divide between calls.
        dispatcher.measure([r for r in readings if r.device == "cpu" or not self.on_zerogpu])

    @property
    def placement(self) -> Placement:
        dispatcher = self.dispatcher
        with self._setup_lock:
            self._placement = self._placement or Placement(dispatcher, self.settings, _weakly(self.readings))
            return self._placement

    @property
    def gpus(self) -> tuple[str, ...]:
        return self._gpus if self.dispatcher else ()

    def gpu(self, index: int, option: str) -> str:
        """Return the GPU with this index, such as "cuda:1", or "cpu" if there is no GPU.

        On ZeroGPU, or with no GPU, the index is ignored, so that the same app file runs there too.
        """
        if self.on_zerogpu or not self.gpus:
            return self.gpus[0] if self.gpus else "cpu"
        if index >= len(self.gpus):
            raise SettingsError(" ".join(device_checks.no_such_gpu(option, index, len(self.gpus))))
        return self.gpus[index]

    @property
    def default_device(self) -> str:
        return self.gpu(self.settings.device_id or 0, "device_id")

    def emptiest_gpu(self) -> str:
        known = {r.device: r.free_mb for r in self.readings() if r.device != "cpu" and r.free_mb is not None}
        return max(known, key=known.__getitem__, default=self.default_device)

    @property
    def gpu_model(self) -> str:
        """The model name of the default device."""
        device = self.default_device
        return spaces_internals.gpu_model() if self.on_zerogpu else self._names[device]

    def app(self) -> advice.App:
        """Return the running app's settings and functions, for the advice. History may not show them yet."""
        plans, archiver = self.registry.plans(), self.history.archiver
        functions = {
            name: plan and advice.Declared(self.registry.specs[name], plan) for name, plan in plans.items()
        }
        is_durable = archiver.is_mounted if archiver else not environment.is_space()
        return advice.App(self.settings, is_durable, functions, self.queue_size if self.on_zerogpu else None)

    def learners(self) -> dict[str, Learner]:
        """Return the `Learner` of each function that has `duration="auto"`, by the function's name."""
        return {
            name: self.learning.learner_for(name, plan.setup or "")
            for name, plan in self.registry.plans().items()
            if plan is not None and plan.duration_kind == "auto"
        }

    def on_serving(self, queue_size: int | None) -> None:
        """Note that the app is now being served. The first time, log the advice."""
        self.queue_size = queue_size
        if not self.settings.disable and self._announce_once.acquire(blocking=False):
            self.registry.warn_about_unknown_functions(self.settings)
            advice.log_soon(self.history, self.app)

    def start(self) -> None:
        """Start the background threads, unless they have been started."""
        if not self._start_once.acquire(blocking=False):
            return
        fingerprint.record_soon(self.history.events, self.settings, _weakly(self._gpu_names))
        self.history.start()
        if self.settings.webhook_url is not None and not environment.replay_folder():
            from ..insights.alerts import outbox, watcher

            self.outbox = outbox.Outbox(self.settings.webhook_url, self.history.events)
            watcher.Watcher(
                self.outbox, self.history, _weakly(self.health_state), _weakly(self._alerts)
            ).start()

    def _gpu_names(self) -> list[str]:
        return [self.gpu_model] if self.on_zerogpu else [self._names[device] for device in self.gpus]

    def _alerts(self) -> tuple[str, ...]:
        return self.settings.alerts

    def open(self, spec: CallSpec) -> Call:
        """Return a new call, which will be recorded when it ends."""
        if self.settings.disable:
            return Call(spec._replace(time_limit=math.inf, memory_mb=None), "python", lambda *_: None)
        self.start()
        with self._count_lock:
            self.total_requests += 1
        if (request := gradio_internals.current_request()) is None:
            return Call(spec, "python", self._record)
        http_request, username = gradio_queue.unwrap_request(request)
        source = gradio_internals.source_of(request if http_request is None else http_request)
        call = Call(spec, source, self._record)
        if http_request is not None:
            call.visitor = self._visitor(http_request, username)
            if (queue := gradio_queue.queue_of()) is not None:
                self.queue_watch.watch(queue)
                call.queue_s = gradio_queue.take_wait_s(http_request, queue)
        return call

    def _visitor(self, http_request: Any, username: str | None) -> str | None:
        if not self.settings.count_visitors:
            return None
        return visitors.visitor_hash(gradio_internals.caller_of(http_request, username))

    def watch_queue(self, blocks: Any) -> None:
        """Show the waiting visitors and the refusals of this app's queue, even before any call has run."""
        if not self.settings.disable:
            self.queue_watch.watch(gradio_queue.queue_of(blocks))

    def queued_visitors(self) -> list[QueuedVisitor]:
        """Return the events that wait in Gradio's queue now, longest wait first. This never raises."""
        return self.queue_watch.visitors()

    def _record_refusal(self, handler: Handler, refusal: gradio_queue.Refusal) -> None:
        self.start()
        self.queue_watch.watch(refusal.queue)
        source = gradio_internals.source_of(refusal.http_request)
        visitor = self._visitor(refusal.http_request, refusal.username)
        record = recording.make_refusal(handler.name, handler.priority, source, visitor)
        self.history.events.stamp(record)
        self.history.refusals.add(record)

    def _count_refusal(self, record: CallRecord, details: CallDetails) -> None:
        spec = self.registry.specs.get(record.function)
        self.ended_calls.add(record, details, spec is None or spec.in_verdict)

    def _record(self, call: Call, failure: Failure | None) -> None:
        if failure is not None:
            failure = failure._replace(
                cause=known_errors.cause_of(failure),
                message=without_tokens(failure.message),
                chained_error=failure.chained_error and without_tokens(failure.chained_error),
            )
        record = recording.make_record(call, failure)
        self.history.events.stamp(record)
        details = recording.make_details(call, record, failure)
        profile, output = call.status.profile(), call.status.output()
        # The detail is added first, so that whoever finds the call finds its detail too.
        if profile is not None or output is not None:
            self.history.details.add(record, profile, output)
        if call.inputs is not None:
            self.history.details.add_inputs(record, call.inputs)
            call.inputs = None
        self.history.add(record, details)
        self.ended_calls.add(record, details, call.spec.in_verdict)
        if details.duration_kind == "auto":
            self.learning.learner_for(record.function, details.setup or "").note(record, details.predicted_s)
        if record.cause is not None:
            self._cure_log.add(record)

    def calls(self) -> list[Call]:
        return [] if self._dispatcher is None else self._dispatcher.calls()

    def calls_in_progress(self) -> list[Call]:
        """Return the calls that wait or hold a device. A call that was stopped holds it until it ends."""
        return [call for call in self.calls() if call.admitted or not call.has_result]

    def verdict(self) -> health.Verdict:
        """Return the app's health. This uses no disk or GPU driver, so it works even if they hang."""
        if self.settings.disable:
            return health.Verdict("idle", "Calls are not watched, because the setting disable is on.", None)
        return self.health_state().verdict()

    def health_state(self) -> health.State:
        ended = self.ended_calls.snapshot(
            lambda name: per_function.overrides_for(self.settings.functions, name).get("in_verdict") is False
        )
        declared = {name for name, spec in self.registry.specs.copy().items() if spec.in_verdict}
        watched = declared | {function.name for function in ended.functions}
        slots = self.max_concurrent or math.inf
        return health.State(ended, self.calls(), slots, host.read(), time.time(), watched)

    def readings(self) -> list[Reading]:
        """Read every device now, GPUs first, and tell the dispatcher how much memory is free."""
        readings = self._read_devices(self.calls())
        self._measure(self.dispatcher, readings)
        return readings

    def samples(self) -> list[Sample]:
        """Return a reading of each device's memory, for the history.

        The history thread calls this once a second, so other periodic work is done here too.
        """
        visitors.drop_old_key()
        if self._placement is not None:
            self._placement.refresh_claims()
        was_idle, self._requests_sampled = self._requests_sampled == self.total_requests, self.total_requests
        if self.settings.memory_optimization and was_idle and not self.on_zerogpu and not self.calls():
            cuda.free_cache()
        now = time.time()
        return [
            Sample(now, reading.device, reading.used_mb, self.dispatcher.reserved_mb(reading.device))
            for reading in self.readings()
        ]

    def _read_devices(self, calls: list[Call]) -> list[Reading]:
        if self.on_zerogpu:
            return [self._read_workers(calls), host.read()]
        return [*(inventory.read_gpus() if self._enable_gpu else []), host.read()]

    def _read_workers(self, calls: list[Call]) -> Reading:
        """Return the GPU memory that ZeroGPU's workers report.

        The web server's process cannot read that memory itself, because `spaces` fakes CUDA there.
        """
        statuses = [call.status for call in calls if call.in_worker and call.status.started_at is not None]
        used_mb = sum((status.loaded_mb or 0) + (status.used_mb or 0) for status in statuses)
        total_mb = sum(status.total_mb or 0 for status in statuses) or None
        return Reading("cuda:0", environment.label(), total_mb, used_mb, own_mb=used_mb)


def _weakly(method: Callable[P, T]) -> Callable[P, T | None]:
    """Return a function that calls `method`, or returns `None` once the method's object is gone.

    The reference is weak, so a background thread does not keep an unused manager alive. The thread ends when
    it gets `None`.
    """
    reference = weakref.WeakMethod(method)
    return lambda *args, **kwargs: None if (alive := reference()) is None else alive(*args, **kwargs)
