"""A job that has left the folder: its script, its log and, while it runs, a note of who runs it."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import time
from pathlib import Path
from typing import NamedTuple

from ..sharing.claims import Process

RUNNING, DONE, FAILED = SHELVES = "running", "done", "failed"


class Note(NamedTuple):
    keeper: Process
    uuid: str
    memory_mb: float | None
    started_at: float
    script: Process | None = None


class Shelved:
    """While it runs, the script has a folder to itself: Python would let one job import another."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name = folder, name
        self.script = folder / RUNNING / name / name
        self.log = folder / RUNNING / f"{name}.log"
        self._note = folder / RUNNING / f".{name}.json"

    @classmethod
    def take(cls, path: Path) -> Shelved:
        """Move a script to `running/`, under a name that no earlier job has."""

        def is_free(name: str) -> bool:
            own = itertools.product(SHELVES, ("", ".log", ".files"))
            return not any(os.path.lexists(path.parent / shelf / (name + end)) for shelf, end in own)

        names = itertools.chain([path.name], (f"{path.stem}.{n}{path.suffix}" for n in itertools.count(2)))
        job = cls(path.parent, next(filter(is_free, names)))
        job.script.parent.mkdir(parents=True)
        if path.is_symlink():  # A relative one would dangle.
            job.script.symlink_to(path.resolve())
            path.unlink()
        else:
            path.rename(job.script)
        return job

    @classmethod
    def running(cls, folder: Path) -> list[Shelved]:
        jobs = [cls(folder, path.name) for path in sorted((folder / RUNNING).glob("*"))]
        return [job for job in jobs if job.shelf() == RUNNING]

    def say(self, text: str) -> None:
        """A full disk must not keep a job from its shelf."""
        with contextlib.suppress(OSError), self.log.open("a", encoding="utf-8", errors="replace") as log:
            log.write(f"[gpu-dash {time.strftime('%Y-%m-%d %H:%M:%S')}] {text}\n")

    def write_note(self, note: Note) -> None:
        draft = self._note.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps(note))
        draft.replace(self._note)

    def note(self) -> Note | None:
        try:
            keeper, uuid, memory_mb, started_at, script = json.loads(self._note.read_bytes())
            return Note(Process(*keeper), uuid, memory_mb, started_at, script and Process(*script))
        except (OSError, ValueError, TypeError):
            return None

    def put_away(self, shelf: str, why: str) -> None:
        self.say(why)
        (target := self.folder / shelf).mkdir(exist_ok=True)
        # The script goes first, as its place is what says how the job ended.
        for path in (self.script, self.log):
            with contextlib.suppress(FileNotFoundError):
                path.rename(target / path.name)
        self._note.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            if any(self.script.parent.iterdir()):  # What it wrote beside itself.
                self.script.parent.rename(target / f"{self.name}.files")
            else:
                self.script.parent.rmdir()

    def shelf(self) -> str | None:
        if os.path.lexists(self.script):
            return RUNNING
        ends = itertools.product((DONE, FAILED), (self.name, self.log.name))
        return next((shelf for shelf, name in ends if os.path.lexists(self.folder / shelf / name)), None)
