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
    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name = folder, name
        self.script = folder / RUNNING / name
        self.log = folder / RUNNING / f"{name}.log"
        self._note = folder / RUNNING / f".{name}.json"

    @classmethod
    def take(cls, path: Path) -> Shelved:
        """Move a script to `running/`, under a name that no earlier job has."""
        names = itertools.chain([path.name], (f"{path.stem}.{n}{path.suffix}" for n in itertools.count(2)))
        name = next(
            n for n in names if not any(os.path.lexists(path.parent / shelf / n) for shelf in SHELVES)
        )
        job = cls(path.parent, name)
        job.script.parent.mkdir(exist_ok=True)
        path.rename(job.script)
        return job

    @classmethod
    def running(cls, folder: Path) -> list[Shelved]:
        paths = sorted((folder / RUNNING).glob("[!.]*"))
        return [cls(folder, path.name) for path in paths if path.suffix != ".log"]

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
        (self.folder / shelf).mkdir(exist_ok=True)
        # The script goes first, as its place is what says how the job ended.
        for path in (self.script, self.log):
            with contextlib.suppress(FileNotFoundError):
                path.rename(self.folder / shelf / path.name)
        self._note.unlink(missing_ok=True)

    def shelf(self) -> str | None:
        return next((shelf for shelf in SHELVES if os.path.lexists(self.folder / shelf / self.name)), None)
