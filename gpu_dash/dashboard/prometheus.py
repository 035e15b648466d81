"""This process's metrics for Prometheus. Their names are public, and docs/reference.md lists them."""

from __future__ import annotations

import typing
import weakref
from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ..core import call_ids, environment
from ..core.records import OUTCOMES
from ..devices.base import MB, Reading
from ..history.rows import StoredCall, held_s
from ..insights.health import VerdictWord
from ..runtime.engine import Engine

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MAX_FUNCTIONS = 50
OTHER = "(other)"

_SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 30, 60, 120, 300, 600)
_BYTES = tuple(MB * 2**power for power in range(6, 18))
_STATES = ("waiting", "starting", "running", "overdue")
_DEVICE_GAUGES = (
    ("memory_used_bytes", "Memory in use, by any process.", "used_mb", MB),
    ("memory_size_bytes", "All the memory of the device, or the container's limit.", "total_mb", MB),
    ("utilization_ratio", "The share of time in which the GPU was busy.", "busy_percent", 0.01),
    ("temperature_celsius", "The GPU's temperature.", "celsius", 1),
    ("power_watts", "The GPU's power draw.", "watts", 1),
)

_metrics: weakref.WeakKeyDictionary[Engine, Metrics] = weakref.WeakKeyDictionary()


def metrics_for(engine: Engine) -> Metrics:
    if engine not in _metrics:
        _metrics[engine] = Metrics(engine)
    return _metrics[engine]


class Metrics:
    """The Prometheus metrics of one `Engine`.

    They have a separate Prometheus registry, so the app's own metrics are neither shown nor changed.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine: Engine = weakref.proxy(engine)
        self._functions: set[str] = set()
        self._registry = CollectorRegistry()
        own: dict[str, Any] = {"namespace": "gpu_dash", "registry": self._registry}
        timed: dict[str, Any] = own | {"buckets": _SECONDS}
        by = ["function"]
        self._calls = Counter("calls", "Calls that have ended.", [*by, "outcome"], **own)
        self._held = Counter(
            "gpu_held_seconds", "Time that calls had a GPU: cold start, run and overhead.", by, **own
        )
        self._requested = Counter(
            "gpu_requested_seconds", "ZeroGPU reservations that were granted.", by, **own
        )
        self._queue = Histogram("queue_seconds", "Time that a request waited in Gradio's queue.", by, **timed)
        self._wait = Histogram("wait_seconds", "Time before a call got its device.", by, **timed)
        self._cold_start = Histogram("cold_start_seconds", "Time to start a new worker.", by, **timed)
        self._run = Histogram("run_seconds", "Time in the function.", by, **timed)
        self._peak = Histogram(
            "peak_memory_bytes", "A call's peak working memory.", by, buckets=_BYTES, **own
        )
        engine.history.subscribe(self._count)

    def text(self) -> bytes:
        self._engine.history.events.wait_for_deploy()
        self._engine.history.refusals.flush()
        self._engine.history.publish()
        for name in self._engine.registry.specs.copy():
            self._label(name)
        return generate_latest(self)

    def _label(self, function: str) -> str:
        """Return a function's label.

        After `MAX_FUNCTIONS` functions, new ones share the label "(other)", to limit the number of series.
        """
        if function not in self._functions:
            if len(self._functions) >= MAX_FUNCTIONS:
                return OTHER
            self._functions.add(function)
            for outcome in OUTCOMES:  # Start each series at 0, or rate() would miss its first failure.
                self._calls.labels(function, outcome)
        return function

    def _count(self, record: StoredCall) -> None:
        function = self._label(record.function)
        self._calls.labels(function, record.outcome).inc(1 + (record.repeats or 0))
        if record.queue_s is not None:
            self._queue.labels(function).observe(record.queue_s)
        if record.run_s is None:
            return
        self._wait.labels(function).observe(record.wait_s or 0)
        self._run.labels(function).observe(record.run_s)
        if record.cold:
            self._cold_start.labels(function).observe(record.startup_s or 0)
        if record.peak_memory_mb is not None:
            self._peak.labels(function).observe(record.peak_memory_mb * MB)
        if record.device != "cpu":
            self._held.labels(function).inc(max(0, held_s(record)))
            if record.requested_s is not None:
                self._requested.labels(function).inc(record.requested_s)

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics. A Space's replicas share one address, so there each series names its replica."""
        replica = {"replica": call_ids.this_process()}
        about = replica | {"deploy": self._engine.history.events.deploy or ""}
        info = GaugeMetricFamily(
            "gpu_dash_info", "Always 1. Its labels name this process.", labels=list(about)
        )
        info.add_metric(list(about.values()), 1)
        yield info
        for family in self._families():
            if environment.is_space():
                family.samples = [each._replace(labels=each.labels | replica) for each in family.samples]
            yield family

    def _families(self) -> Iterator[Metric]:
        for family in self._registry.collect():
            family.samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
            yield family
        engine, history = self._engine, self._engine.history
        word, states = engine.verdict().word, [call.display_state for call in engine.calls()]
        verdicts: dict[str, float] = {each: each == word for each in typing.get_args(VerdictWord)}
        yield _gauge("health", "1 for the current verdict.", "verdict", verdicts)
        yield _gauge(
            "calls_in_flight", "Calls that have not ended.", "state", {s: states.count(s) for s in _STATES}
        )
        yield GaugeMetricFamily(
            "gpu_dash_queued_visitors", "Events that wait in Gradio's queue.", len(engine.queued_visitors())
        )
        yield from self._devices(engine.readings())
        yield CounterMetricFamily(
            "gpu_dash_dropped_records", "Calls that history had no room for.", history.dropped
        )
        if history.archiver is not None and (synced_at := history.archiver.synced_at) is not None:
            yield GaugeMetricFamily("gpu_dash_archive_sync_timestamp_seconds", "The last sync.", synced_at)

    def _devices(self, readings: list[Reading]) -> Iterator[Metric]:
        for name, about, field, scale in _DEVICE_GAUGES:
            known = {r.device: value * scale for r in readings if (value := getattr(r, field)) is not None}
            yield _gauge(f"device_{name}", about, "device", known)
        reserved = {r.device: self._engine.dispatcher.reserved_mb(r.device) * MB for r in readings}
        yield _gauge("device_memory_reserved_bytes", "The sum of running calls' limits.", "device", reserved)


def _gauge(name: str, about: str, label: str, values: dict[str, float]) -> Metric:
    family = GaugeMetricFamily(f"gpu_dash_{name}", about, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
