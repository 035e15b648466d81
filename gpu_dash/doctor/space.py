"""A Space's front matter and requirements, against what ZeroGPU took in August 2026."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from .findings import Finding

_PYTHONS = ("3.10", "3.12")
_LINES = {"torch": ("2.8", "2.9", "2.10", "2.11"), "pydantic": ("2.11", "2.12")}
"""The releases that the platform works with."""
_BROUGHT = {"gradio": "the one that sdk_version names", "spaces": "its own"}
_MOST_DESCRIPTION = 60
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*(?:\n|$)", re.DOTALL)
_LOCAL = re.compile(r"(?:(?:-e|--editable)[ =]*)?(?:\.|file:(?!///))")


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return ""


def _front_matter(folder: Path) -> str | None:
    found = _FRONT_MATTER.match(_text(folder / "README.md"))
    return (
        found[1] if found and re.search(r"^(sdk|app_file|sdk_version)\s*:", found[1], re.MULTILINE) else None
    )


def is_one(folder: Path) -> bool:
    return _front_matter(folder) is not None


def check(folder: Path) -> Iterator[Finding]:
    try:
        front = yaml.safe_load(_front_matter(folder) or "")
    except yaml.YAMLError as error:
        problem = " ".join(str(error).split())
        yield Finding(
            "problem", f"The README's front matter is not YAML: {problem}", "Quote values that hold a colon."
        )
        front = None
    if isinstance(front, dict):
        yield from _of_front_matter(front, folder)
    for line in _text(folder / "requirements.txt").replace("\\\n", " ").splitlines():
        yield from _of_requirement(re.sub(r"(^|\s)(#|--hash).*", "", line).strip(), front)


def _of_front_matter(front: dict[str, Any], folder: Path) -> Iterator[Finding]:
    if front.get("sdk") != "gradio":
        yield Finding(
            "problem", f"ZeroGPU runs only Gradio Spaces, and sdk is {front.get('sdk')}.", "Set sdk: gradio."
        )
        return
    if (major := re.match(r"\d+", str(front.get("sdk_version")))) and int(major[0]) < 4:
        text = f"ZeroGPU needs Gradio 4 or later, and sdk_version is {front['sdk_version']}."
        yield Finding("problem", text, "Raise sdk_version. gpu_dash is tested from 5.49.")
    python = front.get("python_version", _PYTHONS[0])
    if ".".join(str(python).split(".")[:2]) not in _PYTHONS:
        misread = " YAML reads 3.10 without quotes as 3.1." if python == 3.1 else ""
        text = f"ZeroGPU has Python {' and '.join(_PYTHONS)}, and python_version is {python}.{misread}"
        yield Finding("problem", text, f'Set python_version: "{_PYTHONS[0 if misread else -1]}".')
    if (length := len(str(front.get("short_description") or ""))) > _MOST_DESCRIPTION:
        text = f"short_description has {length} characters, and the Hub refuses over {_MOST_DESCRIPTION}."
        yield Finding("problem", text, "Shorten it.")
    if not (folder / (app := str(front.get("app_file") or "app.py"))).is_file():
        yield Finding(
            "problem", f"The Space starts {app}, which is not here.", "Set app_file to the app's file."
        )


def _of_requirement(line: str, front: Any) -> Iterator[Finding]:
    where = f"requirements.txt has `{line}`"
    if _LOCAL.match(line):
        text = f"{where}, but it is installed before the Space's files are copied."
        yield Finding(
            "problem", text, "Install it from a git URL, or leave the package's folder beside the app."
        )
        return
    try:
        requirement = Requirement(line)
    except InvalidRequirement:
        return  # An option or a URL.
    name, allowed = canonicalize_name(requirement.name), requirement.specifier
    if name == "torch" and "+cpu" in str(allowed):
        yield Finding("problem", f"{where}, a build that cannot use a GPU.", "Leave torch unpinned.")
    elif name in _LINES:
        releases = [f"{minor}.{patch}" for minor in _LINES[name] for patch in range(20)]
        releases += [
            own.version for own in allowed if own.version.startswith(tuple(f"{m}." for m in _LINES[name]))
        ]
        if not any(allowed.contains(release) for release in releases if "*" not in release):
            text = f"{where}, and ZeroGPU works with {name} {_LINES[name][0]} to {_LINES[name][-1]}."
            yield Finding("problem", text, f"Leave {name} unpinned.")
    elif name in _BROUGHT and any(own.operator not in (">", ">=") for own in allowed):
        text = f"{where}, but the platform installs {_BROUGHT[name]}."
        sdk_version = (
            str(front.get("sdk_version", "")) if name == "gradio" and isinstance(front, dict) else ""
        )
        clashes = bool(re.fullmatch(r"\d+(\.\d+)*", sdk_version)) and not allowed.contains(sdk_version)
        yield Finding("problem" if clashes else "warning", text, "Remove the line.")
