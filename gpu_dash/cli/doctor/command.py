"""`gpu-dash doctor`: runs the checks of the machine, the settings and the Space, and prints the results."""

from __future__ import annotations

import argparse
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...config import device_checks
from ...config.settings import Settings
from ...core import environment
from ...core.text import printable
from ...devices import host, nvml
from ...devices.base import Reading
from ...errors import SettingsError
from .. import common
from . import Finding, machine

_GPU_FIELDS = ("device", "name", "uuid", "capability", "total_mb", "free_mb")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_json_option(parser)
    parser.set_defaults(run=_doctor)


def _doctor(arguments: argparse.Namespace) -> int:
    from . import space

    on_zerogpu, driver, findings = environment.is_zerogpu(), nvml.driver(), list[Finding]()
    gpus, torch = list[Reading](), None
    if on_zerogpu:
        findings.append(
            Finding("note", "ZeroGPU lends a GPU only inside a call.", "The Stats tab shows it then.")
        )
    else:
        gpus, torch = nvml.visible_gpus(), machine.ask_torch()
        findings += [*machine.check_gpus(driver, gpus), *machine.check_torch(torch, driver, gpus)]
    findings += _check_settings(gpus, on_zerogpu)
    if is_space := space.is_space_folder(Path.cwd()) and environment.platform() != "space":
        findings += space.check(Path.cwd())
    is_ok = all(finding.level != "problem" for finding in findings)
    data: dict[str, Any] = {
        "ok": is_ok,
        "environment": environment.platform(),
        "python": platform.python_version(),
        "driver": {"version": driver.version, "cuda": _format_version(driver.cuda)},
        "cards": [
            {name: getattr(gpu, name) for name in _GPU_FIELDS}
            | {"capability": _format_version(gpu.capability)}
            for gpu in gpus
        ],
        "torch": torch,
        "space_checked": is_space,
        "findings": [finding._asdict() for finding in findings],
    }
    lines = [*_summary_lines(data), ""]
    for finding in findings:
        lines += [f"{finding.level.capitalize()}: {finding.text}", f"  {finding.cure}"]
    common.print_result(arguments, data, "\n".join(map(printable, lines + ["No problems found."] * is_ok)))
    return 0 if is_ok else 1


def _check_settings(gpus: list[Reading], on_zerogpu: bool) -> Iterator[Finding]:
    try:
        settings = Settings()
    except SettingsError as error:
        yield Finding("problem", str(error), "The app will not start until this is fixed.")
        return
    for found_problem in device_checks.find_problems(settings, [*gpus, host.read()], on_zerogpu):
        yield Finding(
            "warning" if found_problem.is_harmless else "problem", found_problem.problem, found_problem.cure
        )


def _format_version(version: tuple[int, int] | None) -> str | None:
    return None if version is None else f"{version[0]}.{version[1]}"


def _summary_lines(data: dict[str, Any]) -> Iterator[str]:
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
    if data["space_checked"]:
        yield "Space        README.md and requirements.txt were checked for ZeroGPU"
    elif data["environment"] != "space":
        yield "Space        not checked: this folder has no README.md with a Space's front matter"
