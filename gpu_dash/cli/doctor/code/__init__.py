"""The rules of `gpu-dash doctor` that read the app's Python code. None of that code is imported or run.

`project` parses the app, `tracing` works out what it would do on ZeroGPU, and `rules` judges that.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import get_args

from .. import Finding, Level
from . import tracing
from .project import Project
from .rules import boundary, reservations, sharing, startup, weights, worker
from .rules.wording import finding, first_of_each

_TRY_THE_EMULATOR = "Run the app under `gpu-dash emulate`, which shows most of the same faults."


def check(project: Project) -> Iterator[Finding]:
    """Yield what would go wrong on ZeroGPU. The files that could not be read are in `project.findings`."""
    if project.module(project.app_file) is None:
        return
    try:
        findings = _apply_rules(project)
    except Exception as error:  # No code, however odd, may keep doctor from reporting its other findings.
        text = f"doctor failed to follow the app's code ({type(error).__name__}), so it was not checked."
        findings = [Finding("note", text, _TRY_THE_EMULATOR, "code-not-checked", project.app_file, 1)]
    findings.sort(key=lambda found: (found.file, found.line, get_args(Level).index(found.level)))
    yield from first_of_each(findings, lambda found: (found.file, found.line, found.rule))


def _apply_rules(project: Project) -> list[Finding]:
    trace = tracing.trace(project)
    findings = list(startup.check(trace, project))
    if trace.gpu_functions:  # Without one, the app is not meant for ZeroGPU, or does not start there.
        findings += reservations.check(trace, project)
        findings += [found for rules in (weights, boundary, sharing, worker) for found in rules.check(trace)]
    if trace.stopped_at:
        text = "The app's code is too long or too deeply nested to follow, so the checks stopped here."
        findings.append(finding("note", "code-not-checked", trace.stopped_at, text, _TRY_THE_EMULATOR))
    return findings
