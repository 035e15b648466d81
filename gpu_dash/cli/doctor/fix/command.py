"""Swaps the decorator in the app's modules, shows or writes the result, and says what is left to do."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from ....core.text import printable
from ....errors import GPUDashError
from ... import common
from .. import front_matter, runtime
from ..code.project import Project
from ..packages import imports
from . import patch
from .plan import Plan


def run(arguments: argparse.Namespace) -> int:
    folder = Path.cwd()
    app = runtime.app_file(front_matter.read(folder))
    project = Project(folder, app)
    if not project.modules:
        reason = project.findings[0].text if project.findings else f"{app} is not here."
        raise GPUDashError(printable(f"{reason} Run this in the folder of a Space whose app can be parsed."))
    plan = Plan(folder, project, arguments.write)
    changes = list(plan.changes.values())
    if arguments.write:
        _write(folder, changes)
    _show(arguments, changes, plan.remarks + (list(_next_steps(folder, project)) if changes else []))
    return 0


def _write(folder: Path, changes: list[patch.Change]) -> None:
    try:
        patch.write(folder, changes)
    except OSError as error:
        raise GPUDashError(printable(f"The swap could not be written: {error.strerror}.")) from None


def _next_steps(folder: Path, project: Project) -> Iterator[str]:
    sources = [module.source for module in project.modules]
    if not imports.installs_gpu_dash(folder):
        yield "Add gpu_dash's git URL to requirements.txt, or copy the gpu_dash folder here."
    if not any("stats_tab" in source for source in sources):
        yield "For the dashboard, import stats_tab from gpu_dash, and call stats_tab() inside your gr.Blocks."
    if not any("max_size" in source for source in sources):
        yield "Call demo.queue(max_size=32). On ZeroGPU, the default queue holds one waiting visitor."
    yield "Set time_limit=… where the default is wrong: 120 s, or twice the duration if that is more."


def _show(arguments: argparse.Namespace, changes: list[patch.Change], to_do: list[str]) -> None:
    """Print the diff to stdout and the rest to stderr, so that the output can be piped to `patch`."""
    diff, files = b"".join(map(patch.diff, changes)), [change.file for change in changes]
    text = diff.decode(errors="backslashreplace")
    if arguments.json:
        written = bool(arguments.write and files)
        common.print_result(arguments, {"files": files, "written": written, "diff": text, "to_do": to_do}, "")
        return
    if sys.stdout.isatty():
        for line in text.splitlines():
            common.print_text(printable(line.expandtabs()))
    else:
        sys.stdout.buffer.write(diff)
    sys.stdout.flush()
    common.say(_summary(files, arguments.write))
    for step in to_do:
        common.say(f"To do: {step}")


def _summary(files: list[str], is_written: bool) -> str:
    if not files:
        return "Found no spaces.GPU that could be swapped."
    return f"Changed {', '.join(files)}." if is_written else "Nothing was changed. Add --write to apply this."
