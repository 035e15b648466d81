"""`gpu-dash doctor`."""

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
from .. import common as shared
from . import Finding, machine

_CARD_FACTS = ("device", "name", "uuid", "capability", "total_mb", "free_mb")


def add(parser: argparse.ArgumentParser) -> None:
    shared.add_json(parser)
    parser.set_defaults(run=_doctor)


def _doctor(arguments: argparse.Namespace) -> int:
    from . import space

    on_zerogpu, driver, findings = environment.is_zerogpu(), nvml.driver(), list[Finding]()
    cards, torch = list[Reading](), None
    if on_zerogpu:
        findings.append(
            Finding("note", "ZeroGPU lends a GPU only inside a call.", "The Stats tab shows it then.")
        )
    else:
        cards, torch = nvml.visible_cards(), machine.ask_torch()
        findings += [*machine.check_gpus(driver, cards), *machine.check_torch(torch, driver, cards)]
    findings += _of_settings(cards, on_zerogpu)
    if is_space := space.is_space_folder(Path.cwd()) and environment.platform() != "space":
        findings += space.check(Path.cwd())
    is_well = all(finding.level != "problem" for finding in findings)
    data: dict[str, Any] = {
        "ok": is_well,
        "environment": environment.platform(),
        "python": platform.python_version(),
        "driver": {"version": driver.version, "cuda": _dotted(driver.cuda)},
        "cards": [
            {name: getattr(card, name) for name in _CARD_FACTS} | {"capability": _dotted(card.capability)}
            for card in cards
        ],
        "torch": torch,
        "space_checked": is_space,
        "findings": [finding._asdict() for finding in findings],
    }
    lines = [*_facts(data), ""]
    for finding in findings:
        lines += [f"{finding.level.capitalize()}: {finding.text}", f"  {finding.cure}"]
    shared.report(arguments, data, "\n".join(map(printable, lines + ["No problems found."] * is_well)))
    return 0 if is_well else 1


def _of_settings(cards: list[Reading], on_zerogpu: bool) -> Iterator[Finding]:
    try:
        settings = Settings()
    except SettingsError as error:
        yield Finding("problem", str(error), "The app will not start until that is put right.")
        return
    for found_problem in device_checks.find_problems(settings, [*cards, host.read()], on_zerogpu):
        yield Finding(
            "warning" if found_problem.is_harmless else "problem", found_problem.problem, found_problem.cure
        )


def _dotted(version: tuple[int, int] | None) -> str | None:
    return None if version is None else f"{version[0]}.{version[1]}"


def _facts(data: dict[str, Any]) -> Iterator[str]:
    driver, torch = data["driver"], data["torch"]
    yield f"Environment  {environment.label()}, Python {data['python']}"
    yield f"Driver       {driver['version'] or 'none'}" + (
        f", up to CUDA {driver['cuda']}" if driver["cuda"] else ""
    )
    for card in data["cards"]:
        memory = (
            "memory unknown"
            if card["free_mb"] is None
            else f"{card['free_mb']:,.0f} of {card['total_mb']:,.0f} MB free"
        )
        capability = f"compute capability {card['capability'] or 'unknown'}"
        yield f"{card['device']:12} {card['name']}, {capability}, {memory}, {card['uuid'] or 'UUID unknown'}"
    if torch is not None and "version" in torch:
        build = f"CUDA {torch['cuda']}" if torch["cuda"] else "CPU build"
        yield f"torch        {torch['version']}, {build}, GPUs seen: {torch['gpus']}"
    if data["space_checked"]:
        yield "Space        README.md and requirements.txt were checked for ZeroGPU"
    elif data["environment"] != "space":
        yield "Space        not checked: this folder has no README.md with a Space's front matter"
