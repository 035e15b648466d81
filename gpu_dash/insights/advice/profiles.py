"""Advice from the profiles: work inside the GPU function that needs no GPU, or that need not be repeated."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from typing import NamedTuple

from ...history.rows import held_s
from ...profiling import phase_rules
from ..explain.lines import time_by_line
from .evidence import Usage, changes
from .items import Advice, runs

_MIN_PROFILES = 5
_MIN_CALL_SHARE = 0.3
"""The work must show in this share of the calls. What only a first call does is not worth moving."""
_MIN_SECONDS = 0.02


class _Rule(NamedTuple):
    kind: str
    phases: dict[str, str]
    """What a line does in each of the rule's phases, as in "line 12 encodes video"."""
    min_share: float
    title: str
    change: str
    caveat: str = ""


_RULES = (
    _Rule(
        "loading",
        {phase_rules.LOADING: "loads weights", phase_rules.DOWNLOADING: "downloads"},
        0.1,
        "It loads or downloads inside the call",
        "Done once at module level, or before the call if it depends on the input",
    ),
    _Rule(
        "writing",
        {
            phase_rules.WRITING_VIDEO: "encodes video",
            phase_rules.WRITING_AUDIO: "writes audio",
            phase_rules.WRITING_IMAGES: "writes images",
        },
        0.1,
        "It writes files inside the call",
        "Done in a plain handler, after the GPU function has returned the data",
        " The data then has to be passed out of the function, which takes some of that back.",
    ),
    _Rule(
        "freeing",
        {phase_rules.FREEING: "frees memory"},
        0.05,
        "empty_cache or gc.collect costs real time",
        "Without it",
        " On a GPU, empty_cache first waits for running kernels, so some of its time may just move.",
    ),
)


def advise(usage: Usage) -> Iterator[Advice]:
    if len(usage.profiled.calls) >= _MIN_PROFILES:
        yield from filter(None, (_apply(rule, usage) for rule in _RULES))


def _apply(rule: _Rule, usage: Usage) -> Advice | None:
    profiles, run_s = usage.profiled.profiles, usage.profiled.mean_s
    found = [(line, phase) for phase in rule.phases for line in time_by_line(profiles, phase)]
    saved_s = min(run_s, sum(line.seconds for line, _ in found))
    calls = sum(not profile.phases.keys().isdisjoint(rule.phases) for profile in profiles)
    if saved_s < max(_MIN_SECONDS, rule.min_share * run_s) or calls < max(2, _MIN_CALL_SHARE * len(profiles)):
        return None
    line, phase = max(found, key=lambda pair: pair[0].seconds)
    evidence = (
        f"{line.frame.place} {rule.phases[phase]} for {100 * line.seconds / run_s:.0f} % of the run time: "
        f"{line.seconds:,.2f} s of {run_s:,.2f} s, as sampled in its last {len(profiles)} calls. "
        f"The line is: {line.frame.source}"
    )
    effect = f"{rule.change}, each call would free its device {saved_s:,.2f} s sooner."
    before_and_after = None
    if requests := usage.requests_s():
        requested_s, share = statistics.fmean(requests), saved_s / run_s
        held = [held_s(call) - share * (call.run_s or 0) for call in usage.runs]
        before_and_after = changes(usage.runs_a_day(requested_s), usage.runs_a_day(requested_s, held))
        if (gain := before_and_after["anonymous"].after - before_and_after["anonymous"].before) >= 0.5:
            effect += f" An anonymous visitor would get {runs(gain)} more runs a day."
    return Advice(
        rule.kind, usage.name, rule.title, evidence, None, effect + rule.caveat, runs_a_day=before_and_after
    )
