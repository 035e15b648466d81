"""Defines the result of one check of the self-test, and writes the report."""

from __future__ import annotations

import collections
import os
import platform
import time
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ...compat import private_names
from ...core import environment
from ...core.text import printable, without_tokens
from ...insights.deploys import packages

_PACKAGES = ("gpu-dash", "gradio", "spaces", "torch")
_MAX_DETAIL_CHARS = 500


class Result(NamedTuple):
    status: Literal["passed", "failed", "skipped"]
    detail: str


def summary(results: Sequence[tuple[str, Result]]) -> str:
    counts = collections.Counter(result.status for _, result in results)
    return ", ".join(f"{counts[each]} {each}" for each in ("failed", "passed", "skipped") if counts[each])


def write(started_at: float, notes: Sequence[str], results: Sequence[tuple[str, Result]]) -> str:
    """Return the report as plain text. It has no token and nothing from a visitor, so it can be published."""
    installed = packages.installed()
    # The source of a package from git can be a private repository, so only its commit is given.
    versions = [
        f"{name} {packages.short_version(installed.get(name, 'not installed'))}" for name in _PACKAGES
    ]
    when = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(started_at))
    lines = [
        f"gpu_dash self-test, {when}: {summary(results)}",
        f"Versions: {', '.join(versions)}, Python {platform.python_version()}",
        f"Platform: {', '.join(filter(None, [environment.label(), os.environ.get('ACCELERATOR')]))}",
        *notes,
    ]
    if lost := private_names.lost_features():
        lines.append(f"Turned off, as a library has changed: {'; '.join(lost)}")
    lines.append("")
    for name, result in results:
        detail = printable(" ".join(without_tokens(result.detail).split()))[:_MAX_DETAIL_CHARS]
        lines.append(f"{result.status:9}{name:12}{detail}")
    return "\n".join(lines)
