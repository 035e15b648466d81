"""A decorated function, and the caller's side of each call to it."""

from __future__ import annotations

import logging
from collections.abc import Generator
from functools import partial
from typing import Any

from . import failures, options
from .calls import Call, Ending
from .context import enclosing_context
from .engine import Engine
from .functions import Args, Function, Kwargs
from .options import Options
from .runners import pool
from .runners.base import Refused, Runner
from .runners.thread import ThreadRunner
from .runners.zerogpu import ZeroGPURunner
from .status import Terms

_MAX_NAME = 200

log = logging.getLogger("gpu_dash")


class Task:
    def __init__(self, function: Function, given: Options, engine: Engine) -> None:
        options.check_ceiling("memory_mb", given.memory_mb, given.priority, engine.settings)
        self.function = function
        self._name = failures.clip((given.name or function.name)[:_MAX_NAME])
        self._options = given
        self._engine = engine
        self._duration = Function(given.duration) if callable(given.duration) else None
        self._runner: Runner = (
            ZeroGPURunner(function, given.size) if engine.on_zerogpu else ThreadRunner(function)
        )

    def call(self, args: Args, kwargs: Kwargs) -> Any:
        if (context := enclosing_context()) is not None:
            return self.function.bind(args, kwargs, context)()
        call = self._open()
        try:
            self._submit(call, args, kwargs)
            call.receive()
            return call.conclude()
        finally:
            call.cancel("its caller was interrupted")

    def stream(self, args: Args, kwargs: Kwargs) -> Generator[Any, None, Any]:
        if (context := enclosing_context()) is not None:
            return (yield from self.function.bind(args, kwargs, context)())
        call = self._open()
        try:
            self._submit(call, args, kwargs)
            while (item := call.receive()) is not None:
                yield item.value
                call.resume.put(None)
            return call.conclude()
        finally:
            call.cancel("its stream was closed")

    def _open(self) -> Call:
        engine, given = self._engine, self._options
        limits = given.limit_s(engine.settings, None), given.limit_mb(engine.settings)
        return engine.open(Terms(self._name, given.priority, engine.default_device, *limits))

    def _submit(self, call: Call, args: Args, kwargs: Kwargs) -> None:
        engine, given = self._engine, self._options
        try:
            if (duration_s := self._duration_s(args, kwargs)) is not None:
                call.terms = call.terms._replace(time_limit=given.limit_s(engine.settings, duration_s))
            work = self._runner.prepare(call, args, kwargs, given.reservation_s(duration_s))
        except Refused as refusal:
            call.fail(refusal.failure)
            return
        except Exception as error:
            call.settle(Ending(failures.raised(error), error=error))
            return

        def job() -> Any:
            ending = work()
            engine.dispatcher.release(call)
            return partial(call.settle, ending)

        engine.dispatcher.submit(
            call, partial(pool.submit, job), devices=(call.terms.device,), wait_s=engine.settings.max_wait_s
        )

    def _duration_s(self, args: Args, kwargs: Kwargs) -> int | None:
        given = self._options
        if self._duration is None:
            return given.duration if isinstance(given.duration, int) else None
        if not self._engine.on_zerogpu and given.time_limit is not None:
            return None  # Nothing here depends on it.
        try:
            value = self._duration.bind(args, kwargs, None)()
            return None if value is None else options.read("The duration", value, options.duration)
        except Exception as error:
            if self._engine.on_zerogpu:
                raise
            # spaces.GPU never calls it off ZeroGPU, so it must not fail a call here.
            log.warning("The duration callable of %s would fail on ZeroGPU: %r", self._name, error)
            return None
