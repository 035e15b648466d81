"""The files of a job that has left the jobs folder: its script, its log and its `RunningInfo`."""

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

RUNNING, DONE, FAILED = _STATE_FOLDERS = "running", "done", "failed"
_SPARE_BYTES = 16
"""The bytes to leave free in a job's name for the suffixes of its other files, such as ".log"."""
_LONGEST_SUFFIX = 16


class RunningInfo(NamedTuple):
    """The processes and the GPU of a running job. It is saved so that a new scheduler can take the job over.

    The file holds a JSON list, so the order of the fields matters.
    """

    supervisor: Process
    """The job's supervisor process."""
    uuid: str
    memory_mb: float | None
    started_at: float
    script: Process | None = None


class JobFiles:
    """The paths of one job's files.

    A running script has a folder of its own. Python puts a script's folder on `sys.path`, so in a shared
    folder one job could import another job's script by accident.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name = folder, name
        self.script = folder / RUNNING / name / name
        self.log = folder / RUNNING / f"{name}.log"
        self.unix_copy = self.script.with_name(".gpu-dash-unix-copy")
        self._info_path = folder / RUNNING / f".{name}.json"

    @classmethod
    def take(cls, path: Path) -> JobFiles:
        """Move a script to `running/`, under a name that no earlier job has."""

        def is_free(name: str) -> bool:
            locations = itertools.product(_STATE_FOLDERS, ("", ".log", ".files"))
            return not any(
                os.path.lexists(path.parent / state / (name + suffix)) for state, suffix in locations
            )

        job = cls(path.parent, next(filter(is_free, _candidate_names(path))))
        job.script.parent.mkdir(parents=True)
        try:
            if path.is_symlink():  # Moving a relative symlink would break it.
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
        return [job for job in jobs if job.state() == RUNNING]

    def write_log(self, text: str) -> None:
        """Append a line to the job's log.

        Errors are ignored, so that a full disk cannot block the job's cleanup.
        """
        with contextlib.suppress(OSError), self.log.open("a", encoding="utf-8", errors="replace") as log:
            log.write(f"[gpu-dash {time.strftime('%Y-%m-%d %H:%M:%S')}] {text}\n")

    def write_info(self, info: RunningInfo) -> None:
        """Save the job's RunningInfo atomically."""
        temporary = self._info_path.with_suffix(f".{os.getpid()}")
        temporary.write_text(json.dumps(info))
        temporary.replace(self._info_path)

    def read_info(self) -> RunningInfo | None:
        """Return the job's saved RunningInfo, or `None` if it is missing or invalid."""
        try:
            supervisor, uuid, memory_mb, started_at, script = json.loads(self._info_path.read_bytes())
            return RunningInfo(
                _parse_process(*supervisor), uuid, memory_mb, started_at, script and _parse_process(*script)
            )
        except (OSError, ValueError, TypeError, OverflowError):
            return None

    def finish(self, state: str, why: str) -> None:
        """Log `why` the job ended, and move its files to the folder `state`, which is DONE or FAILED."""
        self.write_log(why)
        make_folders(self.folder)
        target = self.folder / state
        # Move the script first, because its location shows how the job ended.
        for path in (self.script, self.log):
            with contextlib.suppress(FileNotFoundError):
                path.rename(target / path.name)
        self._info_path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self.unix_copy.unlink(missing_ok=True)
            if any(self.script.parent.iterdir()):  # The script wrote files into its own folder.
                self.script.parent.rename(target / f"{self.name}.files")
            else:
                self.script.parent.rmdir()

    def state(self) -> str | None:
        """Return RUNNING, DONE or FAILED, based on where the job's files are, or `None` if they are gone."""
        if os.path.lexists(self.script):
            return RUNNING
        locations = itertools.product((DONE, FAILED), (self.name, self.log.name))
        return next((state for state, name in locations if os.path.lexists(self.folder / state / name)), None)


def make_folders(folder: Path) -> dict[str, str]:
    """Create `running/`, `done/` and `failed/`.

    A file that has one of those names is renamed. The result maps each such name to the new name.
    """
    renamed = {}
    for path in (folder / state for state in _STATE_FOLDERS):
        if os.path.lexists(path) and not path.is_dir():
            free = next(name for name in _candidate_names(path) if not os.path.lexists(folder / name))
            path.rename(folder / free)
            renamed[path.name] = free
        path.mkdir(exist_ok=True)
    return renamed


def _candidate_names(path: Path) -> Iterator[str]:
    """Yield the file's own name if it is short enough, and then numbered names, shortened if needed."""
    max_bytes = os.pathconf(path.parent, "PC_NAME_MAX") - _SPARE_BYTES
    if len(os.fsencode(path.name)) <= max_bytes:
        yield path.name
    suffix = path.suffix if len(path.suffix) <= _LONGEST_SUFFIX else ""
    stem = path.name.removesuffix(suffix)
    for number in itertools.count(2):
        while stem and len(os.fsencode(f"{stem}.{number}{suffix}")) > max_bytes:
            stem = stem[:-1]
        yield f"{stem}.{number}{suffix}"


def _parse_process(pid: int, born_at: float) -> Process:
    """Return a `Process` from a saved pid and start time.

    Raises ValueError for a pid below 2. No job has such a pid, and a signal to it would reach other
    processes.
    """
    if int(pid) < LOWEST_PID:
        raise ValueError(f"{pid} is not the id of a job")
    return Process(int(pid), float(born_at))
