"""Running a call's fallback on the CPU, under the same limits, when no GPU can be had."""

from __future__ import annotations

import logging
from contextlib import nullcontext

from .. import _gradio, environment, failures
from ..calls import Ending
from ..functions import Function
from ..records import Outcome
from . import packed, torch_modes
from .base import Job
from .thread import ThreadRunner

REASONS: dict[Outcome | None, str] = {
    "quota_exceeded": "There is not enough GPU quota left",
    "no_gpu": "No GPU is free",
    "busy": "The app is busy",
}
"""The outcomes that lead to a fallback, and how each is put to the visitor."""

log = logging.getLogger("gpu_dash")


class FallbackRunner(ThreadRunner):
    """The fallback of a stream may be a plain function, whose result is then the only item."""

    def __init__(self, fallback: Function, streams: bool) -> None:
        super().__init__(fallback)
        self._result_is_item = streams and not fallback.streams

    def _run(self, job: Job, modes: torch_modes.Modes | None) -> Ending:
        call = job.call
        log.info("%s runs its fallback on the CPU: %s.", call.terms.name, call.fallback_reason)
        try:
            _gradio.warn_visitor(
                "Running on the CPU", f"{REASONS[call.fallback_reason]}, so this runs on the CPU."
            )
            with packed.out_of_bounds(call.terms.name) if environment.is_zerogpu() else nullcontext():
                ending = super()._run(job, modes)
        except Exception as error:
            return Ending(failures.raised(error), error=error)
        if self._result_is_item and ending.error is None and not (ending.failure and ending.failure.toast):
            call.emit(ending.value)
            return ending._replace(value=None)
        return ending
