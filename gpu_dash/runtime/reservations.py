"""Chooses the `duration` that each call requests from ZeroGPU, and notes how in the call's details."""

from __future__ import annotations

import logging

from ..compat import spaces_internals
from ..config import options
from ..config.options import Options
from ..config.origins import Origins
from ..core.call import Call
from ..core.call_state import ReservationPlan
from ..core.signature import Args, Kwargs, UserFunction
from ..durations import features, fingerprint, learner
from .engine import Engine

log = logging.getLogger("gpu_dash")


class Reservations:
    def __init__(
        self, name: str, function: UserFunction, given: Options, origins: Origins, engine: Engine
    ) -> None:
        self._name, self._function, self._options, self._engine = name, function, given, engine
        self._callable = UserFunction(given.duration) if callable(given.duration) else None
        self._origins = origins
        self._default_s = given.reservation_s(given.fixed_s)
        self._learns = given.duration == "auto" and not engine.settings.disable
        self._plans: dict[str | None, ReservationPlan] = {}
        if self._learns:
            # Import `fitting` now. A later import could be half done at a fork, and the worker would inherit
            # it in that state.
            from ..durations import fitting  # noqa: F401

    def plan(self) -> ReservationPlan:
        """Return the GPU size and the seconds that the function requests from ZeroGPU.

        They are computed on first use. At decoration it is too early: the plan has a fingerprint of the
        helpers that the function calls, which may be defined later. Also, ZeroGPU chooses its default GPU
        size at launch.
        """
        engine = self._engine
        size = (self._options.size or spaces_internals.default_size()) if engine.on_zerogpu else None
        if (plan := self._plans.get(size)) is None:
            setup = fingerprint.hash_setup(
                fingerprint.hash_code(self._function.target), engine.gpu_model, size
            )
            kind = "callable" if self._callable else "auto" if self._learns else None
            scale = requested_s = None
            if engine.on_zerogpu:
                scale = spaces_internals.duration_scale(size)
                if self._callable is None:
                    requested_s = spaces_internals.requested_seconds(self._default_s, size)
            kind = kind or ("fixed" if self._options.fixed_s else "default")
            plan = self._plans[size] = ReservationPlan(setup, kind, scale, size, requested_s)
            if self._learns:
                # Create the `Learner` for `duration="auto"` now, so that it reads the history before it
                # predicts the first duration.
                engine.learning.learner_for(self._name, setup)
        return plan

    def choose(self, call: Call, args: Args, kwargs: Kwargs, queue_size: int | None) -> int | None:
        """Return the call's `duration`, or `None` for the platform's default.

        This also fills in `call.details` and, if `duration` is a callable, its time limit.
        """
        settings, duration_s = self._engine.settings, self._default_s
        if self._callable and (asked_s := self._call_duration(self._callable, args, kwargs)) is not None:
            duration_s = asked_s
            if not settings.disable:
                call.spec = call.spec._replace(
                    time_limit=self._options.limit_s(settings, asked_s),
                    time_advice=self._origins.time_advice(asked_s),
                )
        if settings.disable:
            return duration_s
        try:
            plan, details = self.plan(), call.details
            details.setup, details.queue_size = plan.setup, queue_size
            details.duration_kind, details.duration_scale = plan.duration_kind, plan.duration_scale
            return self._learned_duration(call, args, kwargs, duration_s) if self._learns else duration_s
        except Exception as error:
            if self._learns:
                learner.warn_once(self._name, type(error).__name__)
            log.debug("The details of a call could not be recorded.", exc_info=True)
            return duration_s

    def _learned_duration(self, call: Call, args: Args, kwargs: Kwargs, default_s: int | None) -> int | None:
        details = call.details
        learner = self._engine.learning.learner_for(self._name, details.setup or "")
        arguments = self._function.arguments_with_defaults(args, kwargs)
        forecast = learner.forecast(features.extract(arguments), call.spec.time_limit)
        details.figures, details.predicted_s = forecast.features_json, forecast.predicted_s
        scale = details.duration_scale
        return default_s if scale is None else forecast.duration_s(scale, default_s)

    def _call_duration(self, duration: UserFunction, args: Args, kwargs: Kwargs) -> int | None:
        if not self._engine.on_zerogpu and self._options.time_limit is not None:
            # Off ZeroGPU, the duration only sets the default time limit, and `time_limit` overrides that.
            return None
        try:
            value = duration.bind(args, kwargs, None)()
            return None if value is None else options.read("The duration", value, options.duration)
        except Exception as error:
            if self._engine.on_zerogpu:
                raise
            # spaces.GPU never runs the callable off ZeroGPU, so its error must not fail the call.
            log.warning("The duration callable of %s would fail on ZeroGPU: %r", self._name, error)
            return None
