"""Gathers all that is known about one call, for its page in the dashboard and for `gpu-dash show`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...core.profile import Profile
from ...durations.features import Features
from ...errors import GPUDashError
from ...history import Store, StoredCall
from ...history.details import input_files, table
from ...history.kinds import group_key
from ...history.selection import Selection
from ..cures import what_to_try
from ..deploys import origins, timeline
from . import inputs, leaks, lines

GPU_CAVEAT = (
    "CUDA kernels run in the background. Their time shows at the line that next waits for them, such as a "
    ".cpu() or an .item(), and not at the line that started them."
)
_LOOK_AT_THE_DEPLOY = "Look first at what changed in the deploy in which this began."
_SHORTEST_SAMPLED_S = 0.08
_NOTABLE_GAP_S = 0.3


class Explanation(NamedTuple):
    call: StoredCall
    profile: Profile | None
    is_recent: bool
    """Whether the call is among the latest, which all keep their detail."""
    output: str | None
    figures: Features
    arguments: dict[str, Any] | None
    """The stored arguments, in a form for a person to read."""
    arguments_problem: str | None
    shared_inputs: str | None
    """A sentence on what the arguments of the calls that failed alike have in common."""
    began_in: timeline.Mention | None
    """The deploy of the first stored call that failed in this way."""

    @property
    def cure(self) -> str | None:
        call = self.call
        if call.outcome == "ok":
            return None
        leak = leaks.describe_leak(self.profile) if call.cause == "memory_leak" else None
        advice = what_to_try(call.outcome, call.error_type, call.cause)
        if call.outcome == "error" and not call.cause and self.began_in and not self.began_in.is_first:
            return f"{_LOOK_AT_THE_DEPLOY} {advice}"
        return " ".join(filter(None, [advice, leak]))

    @property
    def lines(self) -> list[lines.Line]:
        return [] if self.profile is None else lines.time_by_line([self.profile])

    @property
    def profiled_s(self) -> float:
        """The time that the lines are shares of: the run, up to when the call was told to stop."""
        run_s = self.call.run_s or 0
        return min(run_s, self.profile.stopped_s or run_s) if self.profile else run_s

    @property
    def phases(self) -> dict[str, float]:
        return {} if self.profile is None else lines.time_by_phase([self.profile])

    @property
    def why_no_lines(self) -> str:
        if self.call.run_s is None:
            return "The function never began, so there is nothing to sample."
        if not self.is_recent:
            return (
                f"No samples are kept. Only the latest {table.LATEST_CALLS:,} calls keep theirs, and older "
                "ones that failed or were among the slowest."
            )
        if self.call.run_s < _SHORTEST_SAMPLED_S:
            return "The call ended before its first sample."
        return (
            "The call has no samples. The setting profile was off, or C code held Python's lock throughout."
        )

    @property
    def notes(self) -> list[str]:
        """Sentences on what the samples show, and what they cannot."""
        if self.profile is None or not self.profile.samples:
            return []
        run_s, samples = self.profiled_s, self.profile.samples
        notes = [f"From {samples:,} sample{'s' * (samples != 1)} of the stack."]
        if (gap_s := run_s - self.profile.sampled_s) > _NOTABLE_GAP_S + run_s / 50:
            notes.append(f"The last {gap_s:,.1f} s have none: C code kept Python's lock, or the worker died.")
        if (stopping_s := (self.call.run_s or 0) - run_s) > _NOTABLE_GAP_S:
            notes.append(f"It took another {stopping_s:,.1f} s to stop. The shares leave that out.")
        if sum(line.seconds for line in self.lines) > 1.05 * run_s:
            notes.append("Several threads worked at once, so the lines add up to more than the run.")
        return notes + ([GPU_CAVEAT] if self.call.device not in (None, "cpu") else [])

    @property
    def vram_note(self) -> str | None:
        """A sentence on when the holders of VRAM were read."""
        if self.profile is None or (vram := self.profile.vram) is None:
            return None
        if not vram.is_at_failure:
            peak = f" Its peak was {self.call.peak_memory_mb:,.0f} MB." if self.call.peak_memory_mb else ""
            return f"Sampled after {vram.at_s:,.2f} s, when the call held {vram.used_mb:,.0f} MB.{peak}"
        if vram.requested_mb is None:
            return f"Exact, when the call was stopped. It held {vram.used_mb:,.0f} MB."
        return (
            f"Exact, when an allocation of {vram.requested_mb:,.0f} MB failed. The call held "
            f"{vram.used_mb:,.0f} MB, and {vram.gaps_mb or 0:,.0f} MB were free in gaps between tensors."
        )


def explain(
    store: Store, call: StoredCall, inputs_folders: Sequence[Path], output_in_memory: str | None = None
) -> Explanation:
    row = next(iter(table.by_id(store, [call.id])), None)
    arguments = problem = shared = began_in = None
    if call.outcome != "ok":
        shared = inputs.SharedInputs(store, Selection(0, math.inf)).describe(call.function, group_key(call))
        began_in = origins.began_in(store, [call]).get(call.id)
        if (path := input_files.find(inputs_folders, call.id)) is not None:
            try:
                arguments = input_files.InputFile(path).describe()
            except GPUDashError as error:
                problem = str(error)
    return Explanation(
        call,
        None if row is None else row.read_profile(),
        call.started_at >= table.recent_since(store),
        output_in_memory or (None if row is None else row.output),
        inputs.read_figures(call.figures),
        arguments,
        problem,
        shared,
        began_in,
    )
