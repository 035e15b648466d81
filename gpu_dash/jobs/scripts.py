"""Finds the scripts in the jobs folder that are ready to run, and parses their headers."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import stat
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from ..config import options, parsers, sources
from ..core.records import Priority

_QUIET_S = 1.0
"""A script is ready once it has not changed for this many seconds, and no process has it open for writing."""
_HEAD_BYTES = 8192
_HEADER = re.compile(r"\s*#+\s*gpu[-_ ]?dash(?:\s*:|\s(?=[\w\s-]*?\w\s*=))([^#]*)", re.IGNORECASE)
_DOCTOR_COMMENT = re.compile(r"ignore\s*(\[|$)", re.IGNORECASE)
"""Matches the rest of `# gpu-dash: ignore[rule]`, which looks like a header but is for `gpu-dash doctor`."""
_PAIR = re.compile(r"""([\w-]+)\s*=\s*(.*?)[\s,;]*(?=\s[\w-]+\s*=|[,;]\s*[\w-]+\s*=|$)[\s,;]*""")
_TEMPORARY_SUFFIXES = ("~", ".tmp", ".part", ".partial", ".swp", ".crdownload")
_SHELLS = ("sh", "ash", "bash", "dash", "ksh", "zsh")
_PARSERS: dict[str, Callable[[Any], Any]] = {
    "memory_mb": parsers.megabytes,
    "priority": lambda value: options.priority(value.lower()),
    "time_limit": parsers.seconds,
}


class Header(NamedTuple):
    memory_mb: float | None = None
    priority: Priority = "normal"
    time_limit: float | None = None


def read_header(path: Path) -> Header:
    """Parse header lines such as `# gpu-dash: memory_mb=4GB priority=high`. Raises ValueError or OSError."""
    with path.open("rb") as file:
        lines = file.read(_HEAD_BYTES).decode("utf-8-sig", errors="replace").splitlines()
    values: dict[str, Any] = {}
    for text in (found[1].strip() for line in lines if (found := _HEADER.match(line))):
        if _DOCTOR_COMMENT.match(text):
            continue
        if _PAIR.sub("", text):
            raise ValueError(f"its header should read key=value, not {text!r}")
        for raw_key, value in _PAIR.findall(text):
            if (key := sources.normalize_key(raw_key)) not in _PARSERS:
                raise ValueError(
                    f"its header has {raw_key}. {sources.suggest_name(key, list(_PARSERS), 'keys')}"
                )
            try:
                values[key] = _PARSERS[key](value.strip("\"'"))
            except ValueError as error:
                raise ValueError(f"{key} in its header {error}, not {value!r}") from None
    return Header(**values)


def command_for(path: Path) -> list[str] | None:
    """Return the command that runs the file, or `None` if the file is not a script."""
    if path.name.startswith(".") or path.name.endswith(_TEMPORARY_SUFFIXES):
        return None
    first = b""
    with contextlib.suppress(OSError), path.open("rb") as file:
        first = file.readline(256)
    if first.startswith(b"#!") and os.access(path, os.X_OK):
        # Linux would read the CR of a Windows line ending as part of the interpreter's name.
        return [*os.fsdecode(first[2:]).split(), str(path)] if first.endswith(b"\r\n") else [str(path)]
    if program := {".py": sys.executable, ".sh": shutil.which("bash") or "sh"}.get(path.suffix.lower()):
        return [program, str(path)]
    return [*os.fsdecode(first[2:]).split(), str(path)] if first.startswith(b"#!") else None


def is_shell(interpreter: list[str]) -> bool:
    """Return whether these words of a command, such as `env bash -e`, start a shell."""
    return any(os.path.basename(word) in _SHELLS for word in interpreter)


def has_crlf(path: Path) -> bool:
    """Return whether the file's first line has a Windows line ending."""
    with path.open("rb") as file:
        return file.readline().endswith(b"\r\n")


class _Stamp(NamedTuple):
    """The `stat` values that change when a file does."""

    mtime_ns: int
    size: int
    ctime_ns: int
    inode: int


class _ScriptState(NamedTuple):
    """A script at the last scan of the jobs folder."""

    stamp: _Stamp
    since: float
    """When the script was first seen with this stamp."""
    is_ready: bool


class Inbox:
    """Watches the jobs folder for scripts that have been written completely."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._seen: dict[Path, _ScriptState] = {}
        self._check_at = 0.0

    def ready(self) -> list[Path]:
        """Scan the folder, and return the scripts that are ready to run, oldest first."""
        now = time.monotonic()
        self._seen = self._scan(now)
        self._mark_finished_scripts(now)
        ready = [path for path, state in self._seen.items() if state.is_ready]
        return sorted(ready, key=lambda path: (self._seen[path].stamp.mtime_ns, path))

    def _scan(self, now: float) -> dict[Path, _ScriptState]:
        seen = {}
        for path in self._folder.iterdir():
            if (stamp := _file_stamp(path)) is not None:
                if (last := self._seen.get(path)) is not None and last.stamp == stamp:
                    seen[path] = last
                elif command_for(path) is not None:
                    seen[path] = _ScriptState(stamp, now, False)
        return seen

    def _mark_finished_scripts(self, now: float) -> None:
        quiet = [
            path
            for path, state in self._seen.items()
            if not state.is_ready and state.stamp.size and now >= state.since + _QUIET_S
        ]
        if quiet and now >= self._check_at:  # Listing every process's open files is slow.
            self._check_at, unfinished = now + _QUIET_S, _open_for_writing()
            for path in quiet:
                self._seen[path] = self._seen[path]._replace(
                    is_ready=os.path.realpath(path) not in unfinished
                )

    def unready(self) -> dict[Path, float]:
        """Return the seconds since the last change of each script that is empty or still being written."""
        return {
            path: time.monotonic() - state.since for path, state in self._seen.items() if not state.is_ready
        }

    def is_unchanged(self, path: Path) -> bool:
        return path in self._seen and self._seen[path].stamp == _file_stamp(path)


def _file_stamp(path: Path) -> _Stamp | None:
    """Return a file's stamp, or `None` for anything but a regular file."""
    try:
        status = path.stat()
    except OSError:
        return None
    stamp = _Stamp(status.st_mtime_ns, status.st_size, status.st_ctime_ns, status.st_ino)
    return stamp if stat.S_ISREG(status.st_mode) else None


def _open_for_writing() -> set[str]:
    """Return the paths of the files that any process has open for writing.

    Only the processes that the current user may inspect are checked. If the system does not report whether a
    file is open for reading or for writing, every open file is returned.
    """
    return {
        file.path
        for process in psutil.process_iter(["open_files"])
        for file in process.info["open_files"] or ()
        if getattr(file, "mode", "w") != "r"
    }
