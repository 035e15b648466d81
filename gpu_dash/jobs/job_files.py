"""A job that has left the folder: its script, its log and, while it runs, a note of who runs it."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..runners.workers.signalling import LOWEST_PID
from ..scheduling.claims import Process

RUNNING, DONE, FAILED = SHELVES = "running", "done", "failed"
_SPARE_BYTES = 16
"""A job's name leaves this much room for what the names of its log, its note and its files add to it."""
_LONGEST_SUFFIX = 16


class RunningInfo(NamedTuple):
    keeper: Process
    uuid: str
    memory_mb: float | None
    started_at: float
    script: Process | None = None


class JobFiles:
    """While it runs, the script has a folder to itself: Python would let one job import another."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name = folder, name
        self.script = folder / RUNNING / name / name
        self.log = folder / RUNNING / f"{name}.log"
        self.unix_copy = self.script.with_name(".gpu-dash-unix-copy")
        self._note = folder / RUNNING / f".{name}.json"

    @classmethod
    def take(cls, path: Path) -> JobFiles:
        """Move a script to `running/`, under a name that no earlier job has."""

        def is_free(name: str) -> bool:
            own = itertools.product(SHELVES, ("", ".log", ".files"))
            return not any(os.path.lexists(path.parent / shelf / (name + end)) for shelf, end in own)

        job = cls(path.parent, next(filter(is_free, _names_for(path))))
        job.script.parent.mkdir(parents=True)
        try:
            if path.is_symlink():  # A relative one would dangle.
                job.script.symlink_to(path.resolve())
                path.unlink()
            else:
                path.rename(job.script)
        except OSError:
            if path.is_symlink() and os.path.islink(job.script):
                job.script.unlink()
            job.script.parent.rmdir()
            raise
        return job

    @classmethod
    def running(cls, folder: Path) -> list[JobFiles]:
        jobs = [cls(folder, path.name) for path in sorted((folder / RUNNING).glob("*"))]
        return [job for job in jobs if job.shelf() == RUNNING]

    def say(self, text: str) -> None:
        """A full disk must not keep a job from its shelf."""
        with contextlib.suppress(OSError), self.log.open("a", encoding="utf-8", errors="replace") as log:
            log.write(f"[gpu-dash {time.strftime('%Y-%m-%d %H:%M:%S')}] {text}\n")

    def write_note(self, note: RunningInfo) -> None:
        draft = self._note.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps(note))
        draft.replace(self._note)

    def note(self) -> RunningInfo | None:
        try:
            keeper, uuid, memory_mb, started_at, script = json.loads(self._note.read_bytes())
            return RunningInfo(_process(*keeper), uuid, memory_mb, started_at, script and _process(*script))
        except (OSError, ValueError, TypeError, OverflowError):
            return None

    def put_away(self, shelf: str, why: str) -> None:
        self.say(why)
        make_folders(self.folder)
        target = self.folder / shelf
        # The script goes first, as its place is what says how the job ended.
        for path in (self.script, self.log):
            with contextlib.suppress(FileNotFoundError):
                path.rename(target / path.name)
        self._note.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self.unix_copy.unlink(missing_ok=True)
            if any(self.script.parent.iterdir()):  # What it wrote beside itself.
                self.script.parent.rename(target / f"{self.name}.files")
            else:
                self.script.parent.rmdir()

    def shelf(self) -> str | None:
        if os.path.lexists(self.script):
            return RUNNING
        ends = itertools.product((DONE, FAILED), (self.name, self.log.name))
        return next((shelf for shelf, name in ends if os.path.lexists(self.folder / shelf / name)), None)


def make_folders(folder: Path) -> dict[str, str]:
    """Make `running/`, `done/` and `failed/`. Returns the new name of each file that was in their way."""
    renamed = {}
    for path in (folder / shelf for shelf in SHELVES):
        if os.path.lexists(path) and not path.is_dir():
            free = next(name for name in _names_for(path) if not os.path.lexists(folder / name))
            path.rename(folder / free)
            renamed[path.name] = free
        path.mkdir(exist_ok=True)
    return renamed


def _names_for(path: Path) -> Iterator[str]:
    """Yield the file's own name if it is short enough, and then numbered names that are cut to fit."""
    most_bytes = os.pathconf(path.parent, "PC_NAME_MAX") - _SPARE_BYTES
    if len(os.fsencode(path.name)) <= most_bytes:
        yield path.name
    suffix = path.suffix if len(path.suffix) <= _LONGEST_SUFFIX else ""
    stem = path.name.removesuffix(suffix)
    for number in itertools.count(2):
        while stem and len(os.fsencode(f"{stem}.{number}{suffix}")) > most_bytes:
            stem = stem[:-1]
        yield f"{stem}.{number}{suffix}"


def _process(pid: int, born_at: float) -> Process:
    """Return a process that a note names. Raises ValueError for an id that no job can have."""
    if int(pid) < LOWEST_PID:
        raise ValueError(f"{pid} is not the id of a job")
    return Process(int(pid), float(born_at))
