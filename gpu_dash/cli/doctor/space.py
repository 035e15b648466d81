"""Checks a Space's folder for ZeroGPU: its front matter, its requirements and its app's code."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from . import Finding, code, front_matter, hub_rules, runtime, silencing
from .code.project import Project
from .front_matter import FrontMatter
from .packages import builds, imports, pins
from .packages.requirements import Requirements

_SIGNS_OF_A_SPACE = ("gradio", "spaces", "gpu_dash")
_NO_FRONT_MATTER = Finding(
    "note",
    "README.md has no front matter, and a Space needs it to start. So app.py was checked for ZeroGPU's "
    "default Python and the newest Gradio allowed, and what would be a problem there is only a warning.",
    "For a Space, begin README.md with a line of ---, then sdk: gradio and sdk_version, then --- again.",
    "no-front-matter",
    front_matter.FILE,
    1,
)
_UNREAD_REQUIREMENTS = ("file-not-checked", "invalid-requirement", "local-requirement")
"""With a finding of one of these rules, requirements.txt may name packages that were not read."""


class Result(NamedTuple):
    findings: list[Finding]
    silenced: int = 0
    """How many more findings there are, which comments silenced."""
    is_checked: bool = True
    """False if the folder does not look like a Space."""


def check(folder: Path) -> Result:
    front = front_matter.read(folder)
    project = Project(folder, runtime.app_file(front))
    if not (front.is_present or _looks_like_a_space(project)):
        has_app = os.path.lexists(folder / "app.py")
        findings = [found if has_app else found.at_most_warning() for found in front.findings]
        return Result(findings, is_checked=False)
    requirements = Requirements(folder, runtime.versions_for(front).python)
    findings = list(_find(folder, front, project, requirements))
    if not (front.is_present or front.findings):  # The app may never be meant for a Space.
        findings = [_NO_FRONT_MATTER, *(found.at_most_warning() for found in findings)]
    ignores = front.ignores + requirements.ignores
    for module in project.modules:
        ignores += silencing.from_python(module.file, module.source)
    standing, silenced = silencing.apply(list(dict.fromkeys(findings)), ignores)
    return Result(sorted(standing, key=lambda found: (found.file or "", found.line or 0)), silenced)


def _find(
    folder: Path, front: FrontMatter, project: Project, requirements: Requirements
) -> Iterator[Finding]:
    yield from (*front.findings, *hub_rules.check(front))
    if front.values:
        yield from runtime.check(front, folder)
        if front.text("sdk") in ("docker", "static", "streamlit"):
            return  # Such a Space is built in another way.
    yield from requirements.findings
    if front.values or not front.findings:  # Otherwise the Space's Python and Gradio are unknown.
        yield from _check_packages(folder, runtime.versions_for(front), project, requirements)
    yield from (found._replace(line=found.line or 1) for found in (*project.findings, *code.check(project)))


def _check_packages(
    folder: Path, versions: runtime.Runtime, project: Project, requirements: Requirements
) -> Iterator[Finding]:
    versions = runtime.with_pinned_gradio(versions, requirements.entries)
    yield from pins.check(requirements.entries, versions)
    yield from builds.check(requirements.entries, versions.python)
    if not any(found.rule in _UNREAD_REQUIREMENTS for found in requirements.findings):
        yield from imports.check(project, folder, requirements.entries, versions)


def _looks_like_a_space(project: Project) -> bool:
    return any(each.name.partition(".")[0] in _SIGNS_OF_A_SPACE for each in project.external_imports())
