"""Reads requirements.txt as pip does on a Space, and reports the lines that it would fail on."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from .. import Finding, files, silencing

FILE = "requirements.txt"
_MAX_MB = 1
_MAX_REQUIREMENTS = 1_000
_MAX_LENGTH = 2_000
_COMMENT = re.compile(r"(?:^|(?<=\s))#.*")
_OPTIONS = re.compile(r"\s--?[a-zA-Z].*")
_LOCAL = re.compile(
    r"(-e|--editable)[ =]+(?![ =]|\w+\+)|[./]|([^\s@]+\s*@\s*)?file:|[^\s:@]+\.(whl|tar\.gz|zip)$"
    r"|(-r|-c|--requirement|--constraint)[ =]*(?![ =]|https?:)\S"
)
"""Matches a line that names a local path or file."""
_URL = re.compile(r"(?:(?:-e|--editable|-r|--requirement)[ =]*)?([\w+]+://\S+?)(?:(?:\s+;|;\s)(.*))?")


class Entry(NamedTuple):
    """A package that a line installs on the Space."""

    name: str
    """The canonical name. For a URL it is a guess, and may be empty."""
    specifier: SpecifierSet
    extras: frozenset[str]
    url: str | None
    text: str
    line: int

    def problem(self, rule: str, fault: str, cure: str) -> Finding:
        return _problem(self.text, self.line, rule, fault, cure)


class Requirements:
    """The contents of a requirements file. Environment markers are evaluated for the Space's `python`."""

    def __init__(self, folder: Path, python: str, file: str = FILE) -> None:
        self.entries: list[Entry] = []
        self.findings: list[Finding] = []
        self.ignores: list[silencing.Ignore] = []
        self._environment = marker_environment(python)
        try:
            self._read(file, files.read_text(folder, file, _MAX_MB))
        except files.Refused as refusal:
            self.entries, self.findings = [], [refusal.finding]

    def _read(self, file: str, text: str) -> None:
        units = list[range]()
        for lines, content in _logical_lines(text):
            units.append(lines)
            if len(units) > _MAX_REQUIREMENTS:
                raise files.Refused(
                    file, f"has over {_MAX_REQUIREMENTS:,} requirements", "List fewer.", lines[0]
                )
            if len(content) > _MAX_LENGTH:
                raise files.Refused(
                    file, f"has a line of over {_MAX_LENGTH:,} characters", "Shorten it.", lines[0]
                )
            self._read_line(content, lines[0])
        found = (_COMMENT.search(line) for line in text.splitlines())
        comments = [(number, comment[0]) for number, comment in enumerate(found, 1) if comment]
        self.ignores += silencing.from_comments(file, comments, units)

    def _read_line(self, text: str, line: int) -> None:
        if _LOCAL.match(text):
            fault = "but it is installed before the Space's files are copied, so the build fails"
            cure = "Name packages or URLs, or leave the package's folder beside the app."
            self.findings.append(_problem(text, line, "local-requirement", fault, cure))
        elif re.match(r"(-i|--index-url)\b.*/whl/cpu", text):
            self.findings.append(
                _problem(text, line, "cpu-torch", "whose torch cannot use a GPU", "Remove the line.")
            )
        elif _URL.fullmatch(text) or not text.startswith("-"):
            try:
                self.entries += self._parse(text, line)
            except (ValueError, KeyError, RecursionError):  # The last two come from odd markers.
                fault = "which pip cannot read, so the build fails"
                cure = "Write it as name, or as name==version."
                self.findings.append(_problem(text, line, "invalid-requirement", fault, cure))

    def _parse(self, text: str, line: int) -> Iterator[Entry]:
        bare_url = _URL.fullmatch(text)
        parsed = Requirement(("url" + (f";{bare_url[2]}" if bare_url[2] else "")) if bare_url else text)
        if parsed.marker is None or parsed.marker.evaluate(self._environment):
            name, url = (_guess_name(bare_url[1]), bare_url[1]) if bare_url else (parsed.name, parsed.url)
            yield Entry(canonicalize_name(name), parsed.specifier, frozenset(parsed.extras), url, text, line)


def marker_environment(python: str) -> dict[str, str]:
    """Return the values of pip's environment markers on a Space."""
    return {
        "python_version": python.rpartition(".")[0],
        "python_full_version": python,
        "implementation_version": python,
        "implementation_name": "cpython",
        "platform_python_implementation": "CPython",
        "sys_platform": "linux",
        "platform_system": "Linux",
        "os_name": "posix",
        "platform_machine": "x86_64",
        "extra": "",
    }


def file_name(url: str) -> str:
    return unquote(re.split(r"[?#]", url)[0].rstrip("/").rpartition("/")[2])


def _guess_name(url: str) -> str:
    """Return the name in `#egg=`, or else that of the wheel or the repository."""
    if egg := re.search(r"[#&]egg=([\w.-]+)", url):
        return egg[1]
    name = file_name(url.split("/", 3)[-1].partition("@")[0])  # After the host, an @ begins a revision.
    return name.partition("-")[0] if name.endswith(".whl") else name.removesuffix(".git")


def _logical_lines(text: str) -> Iterator[tuple[range, str]]:
    """Yield each requirement, without its comment and options, and the lines that it takes."""
    parts = list[str]()
    for number, line in enumerate([*text.splitlines(), ""], 1):
        parts.append("" if line.lstrip().startswith("#") else line)
        if not parts[-1].endswith("\\"):
            joined = "".join(part.removesuffix("\\") for part in parts)
            if content := _OPTIONS.sub("", _COMMENT.sub("", joined).strip()).strip():
                yield range(number - len(parts) + 1, number + 1), content
            parts = []


def _problem(text: str, line: int, rule: str, fault: str, cure: str) -> Finding:
    return Finding("problem", f"{FILE} has `{files.shorten(text)}`, {fault}.", cure, rule, FILE, line)
