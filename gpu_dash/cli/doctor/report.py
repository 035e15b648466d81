"""Turns the data of `gpu-dash doctor --json` into text for a terminal."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...core import environment
from ...core.text import printable

_MAX_SHOWN = 200


def as_text(data: dict[str, Any]) -> str:
    lines = [*(_machine_lines(data) if data["machine_checked"] else ()), *_space_lines(data), ""]
    for finding in data["findings"][:_MAX_SHOWN]:
        lines += _finding_lines(finding)
    if (more := len(data["findings"]) - _MAX_SHOWN) > 0:
        lines.append(f"There are {more:,} more findings, which --json lists.")
    if count := data["silenced"]:
        lines.append(f"Comments silenced {count} finding{'s' * (count > 1)}.")
    return "\n".join(map(printable, lines + ["No problems found."] * data["ok"]))


def _finding_lines(finding: dict[str, Any]) -> list[str]:
    lines = [f"{finding['level'].capitalize()}: {finding['text']}", f"  {finding['cure']}"]
    if finding["file"] is None:
        return lines
    return [f"{finding['file']}:{finding['line']}: [{finding['rule']}] {lines[0]}", lines[1]]


def _machine_lines(data: dict[str, Any]) -> Iterator[str]:
    """Yield the lines that describe the machine, which are printed above the findings."""
    driver, torch = data["driver"], data["torch"]
    yield f"Environment  {environment.label()}, Python {data['python']}"
    yield f"Driver       {driver['version'] or 'none'}" + (
        f", up to CUDA {driver['cuda']}" if driver["cuda"] else ""
    )
    for gpu in data["cards"]:
        memory = (
            "memory unknown"
            if gpu["free_mb"] is None
            else f"{gpu['free_mb']:,.0f} of {gpu['total_mb']:,.0f} MB free"
        )
        capability = f"compute capability {gpu['capability'] or 'unknown'}"
        yield f"{gpu['device']:12} {gpu['name']}, {capability}, {memory}, {gpu['uuid'] or 'UUID unknown'}"
    if torch is not None and "version" in torch:
        build = f"CUDA {torch['cuda']}" if torch["cuda"] else "CPU build"
        yield f"torch        {torch['version']}, {build}, GPUs seen: {torch['gpus']}"


def _space_lines(data: dict[str, Any]) -> Iterator[str]:
    if data["space_checked"]:
        yield "Space        its files and code were checked for ZeroGPU"
    elif data["environment"] != "space" or not data["machine_checked"]:
        yield "Space        not checked: this folder has no Space's README.md, and no Gradio app.py"
