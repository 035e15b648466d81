"""Checks a Space's README front matter and requirements against what ZeroGPU supported in August 2026."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from . import Finding

_PYTHON_VERSIONS = ("3.10", "3.12")
_TORCH_VERSIONS = ("2.8", "2.9", "2.10", "2.11")
_SUPPORTED: dict[str, tuple[str, ...]] = {
    "torch": _TORCH_VERSIONS,
    "torchaudio": _TORCH_VERSIONS,
    "torchvision": ("0.23", "0.24", "0.25", "0.26"),
}
_SUPPORTED |= {"pydantic": ("2.11", "2.12")}
"""The minor versions of each package that ZeroGPU supports.

torchaudio and torchvision are listed because each of their releases requires one specific version of torch.
"""
_PREINSTALLED = {"gradio": "the one that sdk_version names", "spaces": "its own"}
"""Maps each package that Hugging Face preinstalls to the words that describe its version in a message."""
_MAX_DESCRIPTION_LENGTH = 60
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*(?:\n|$)", re.DOTALL)
_LOCAL_REQUIREMENT = re.compile(
    r"(-e|--editable)[ =]+(?!\w+\+)|[./]|(\S+\s*@\s*)?file:|[^\s:@]+\.(whl|tar\.gz|zip)$"
)
"""Matches a requirement that is a local path or file."""
_SPACE_MARKERS = {
    "sys_platform": "linux",
    "platform_system": "Linux",
    "os_name": "posix",
    "platform_machine": "x86_64",
}
"""The values of pip's environment markers on a Space."""


def _read_text(path: Path) -> str:
    """Return a file's text, or "" if it cannot be read. Like pip, accept UTF-16, which PowerShell writes."""
    try:
        data = path.read_bytes()
    except OSError:
        return ""
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    return data.decode(encoding, errors="replace").replace("\r\n", "\n")


def _front_matter(folder: Path) -> str | None:
    """Return the YAML at the top of README.md, or `None` if it is missing or does not describe a Space."""
    found = _FRONT_MATTER.match(_read_text(folder / "README.md"))
    return (
        found[1] if found and re.search(r"^(sdk|app_file|sdk_version)\s*:", found[1], re.MULTILINE) else None
    )


def is_space_folder(folder: Path) -> bool:
    return _front_matter(folder) is not None


def check(folder: Path) -> Iterator[Finding]:
    try:
        # BaseLoader keeps every value as a string.
        front = yaml.load(_front_matter(folder) or "", yaml.BaseLoader)
    except yaml.YAMLError as error:
        problem = " ".join(str(error).split())
        yield Finding(
            "problem", f"The README's front matter is not YAML: {problem}", "Quote values that hold a colon."
        )
        front = None
    if isinstance(front, dict):
        yield from _check_front_matter(front, folder)
        yield from _check_gpu_dash_is_installed(folder, str(front.get("app_file") or "app.py"))
    for line in _read_text(folder / "requirements.txt").replace("\\\n", " ").splitlines():
        yield from _check_requirement(re.sub(r"(^|\s)(#|--hash).*", "", line).strip(), front)


def _check_front_matter(front: dict[str, Any], folder: Path) -> Iterator[Finding]:
    if front.get("sdk") != "gradio":
        yield Finding(
            "problem", f"ZeroGPU runs only Gradio Spaces, and sdk is {front.get('sdk')}.", "Set sdk: gradio."
        )
        return
    if (major := re.match(r"\d+", str(front.get("sdk_version")))) and int(major[0]) < 4:
        text = f"ZeroGPU needs Gradio 4 or later, and sdk_version is {front['sdk_version']}."
        yield Finding("problem", text, "Raise sdk_version. gpu_dash is tested from 5.49.")
    python = str(front.get("python_version") or _PYTHON_VERSIONS[0])
    if re.search(r"^python_version\s*:\s*3\.10\s*(#.*)?$", _front_matter(folder) or "", re.MULTILINE):
        python = "3.1"
    if ".".join(python.split(".")[:2]) not in _PYTHON_VERSIONS:
        misread = " YAML reads 3.10 without quotes as 3.1." if python == "3.1" else ""
        text = (
            f"ZeroGPU has Python {' and '.join(_PYTHON_VERSIONS)}, and python_version is {python}.{misread}"
        )
        yield Finding("problem", text, f'Set python_version: "{_PYTHON_VERSIONS[0 if misread else -1]}".')
    if (length := len(str(front.get("short_description") or ""))) > _MAX_DESCRIPTION_LENGTH:
        text = (
            f"short_description has {length} characters, and the Hub refuses over {_MAX_DESCRIPTION_LENGTH}."
        )
        yield Finding("problem", text, "Shorten it.")
    if not (folder / (app := str(front.get("app_file") or "app.py"))).is_file():
        yield Finding(
            "problem", f"The Space starts {app}, which is not here.", "Set app_file to the app's file."
        )


def _check_gpu_dash_is_installed(folder: Path, app: str) -> Iterator[Finding]:
    """Yield a problem if the app imports gpu_dash but the Space would not have it installed."""
    is_imported = re.search(r"^\s*(from|import) gpu_dash", _read_text(folder / app), re.MULTILINE)
    lines = [
        line for line in _read_text(folder / "requirements.txt").splitlines() if "HOST/OWNER" not in line
    ]
    is_installed = (folder / "gpu_dash").is_dir() or any(
        re.match(r"[^#]*(gpu.dash|://)", line, re.I) for line in lines
    )
    if is_imported and not is_installed:
        text = f"{app} imports gpu_dash, but requirements.txt does not install it."
        yield Finding("problem", text, "Add its repository's git URL, or copy the gpu_dash folder here.")


def _check_requirement(line: str, front: Any) -> Iterator[Finding]:
    where = f"requirements.txt has `{line}`"
    if _LOCAL_REQUIREMENT.match(line) or re.match(
        r"(-r|-c|--requirement|--constraint)\b[ =]*(?!\s|https?:)", line
    ):
        text = f"{where}, but it is installed before the Space's files are copied."
        yield Finding("problem", text, "Name packages or URLs, or leave the package's folder beside the app.")
        return
    if re.match(r"(-i|--index-url)\b.*/whl/cpu", line):
        yield Finding("problem", f"{where}, whose torch cannot use a GPU.", "Remove the line.")
    if not line or re.match(r"-|[\w+]+://", line):
        return
    try:
        requirement = Requirement(line)
    except InvalidRequirement:
        yield Finding("problem", f"{where}, which pip cannot read.", "Write it as name, or as name==version.")
        return
    if requirement.marker is not None and not requirement.marker.evaluate(_SPACE_MARKERS | {"extra": ""}):
        return
    name, allowed = canonicalize_name(requirement.name), requirement.specifier
    if name == "torch" and "+cpu" in str(allowed):
        yield Finding("problem", f"{where}, a build that cannot use a GPU.", "Leave torch unpinned.")
    elif name in _SUPPORTED:
        releases = [f"{minor}.{patch}" for minor in _SUPPORTED[name] for patch in range(20)]
        releases += [
            clause.version
            for clause in allowed
            if clause.version.startswith(tuple(f"{m}." for m in _SUPPORTED[name]))
        ]
        if not any(allowed.contains(release) for release in releases if "*" not in release):
            text = f"{where}, and ZeroGPU works with {name} {_SUPPORTED[name][0]} to {_SUPPORTED[name][-1]}."
            yield Finding("problem", text, f"Leave {name} unpinned.")
    elif name in _PREINSTALLED:
        text = f"{where}, but the platform installs {_PREINSTALLED[name]}."
        sdk_version = (
            str(front.get("sdk_version", "")) if name == "gradio" and isinstance(front, dict) else ""
        )
        if re.fullmatch(r"\d+(\.\d+)*", sdk_version) and not allowed.contains(sdk_version):
            yield Finding("problem", text, "Remove the line.")
        elif any(clause.operator not in (">", ">=") for clause in allowed):
            yield Finding("warning", text, "Remove the line.")
