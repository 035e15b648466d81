"""The loop that starts a folder's scripts as cards have room, and notices when they end."""

from __future__ import annotations

import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from ..config.settings import Settings
from ..core.records import PRIORITIES
from ..devices.base import Reading
from ..history import paths
from ..runners.workers.signalling import signal_group
from ..scheduling.admission import Request
from ..scheduling.claims import Claim, Process
from ..scheduling.gpu_picker import GPUPicker, environment_for
from . import scripts, supervisor
from .job_files import DONE, FAILED, RUNNING, JobFiles, RunningInfo, make_folders
from .scripts import Header, Inbox

_LEAST_MB = 1024
"""Must be free for a job that does not say what it needs."""
_RETRY_S = 60
"""How long a script that could not be moved is left alone."""
_KEEPER = f"""import sys
sys.path[:] = [*filter(None, sys.path), {str(Path(__file__).parents[2])!r}]
from {supervisor.__name__} import main
main()"""
"""Without the working folder on its path, since that could be the folder of jobs."""
_INTERRUPTED = (
    "It was interrupted, as the machine or the process that watched it went down. It may have done some "
    "or all of its work, so it is not run again. To do that, move it back to the folder."
)


@dataclass
class _Running:
    job: JobFiles
    note: RunningInfo
    request: Request
    process: subprocess.Popen[bytes] | None = None
    """`None` for one that an earlier runner started."""
    claims: Sequence[Claim] = ()


class JobScheduler:
    def __init__(
        self, folder: Path, cards: GPUPicker, settings: Settings, hold_s: float, say: Callable[[str], None]
    ) -> None:
        self.inbox = Inbox(folder)
        self.running: list[_Running] = []
        self.waiting: dict[Path, float] = {}
        """When each script began to wait."""
        self.failed = 0
        self._retry_at: dict[Path, float] = {}
        self._folder, self._cards, self._settings, self._hold_s, self._say = (
            folder,
            cards,
            settings,
            hold_s,
            say,
        )
        self._me = Process.from_pid(os.getpid())

    def take_over(self) -> None:
        """Go on with what an earlier runner left."""
        self._make_shelves()
        for job in JobFiles.running(self._folder):
            if (note := job.note()) is None or not note.keeper.alive():
                self._bury(job)
                continue
            request = self._request(job.name, note.memory_mb)
            request.granted = next(
                (d for d, card in self._cards.readings.items() if card.uuid == note.uuid), None
            )
            if request.granted is not None:
                self._cards.admission.pools[request.granted].holders.append(request)
            self.running.append(_Running(job, note, request))
            self._say(f"{job.name} is still running.")

    def reap(self) -> None:
        for run in list(self.running):
            if run.note.keeper.alive() if run.process is None else run.process.poll() is None:
                continue
            self.running.remove(run)
            self._cards.admission.leave(run.request)
            self._bury(run.job)
            with self._cards.locked():
                for claim in run.claims:
                    self._cards.claims.drop(claim)
                device = run.request.granted
                if self._hold_s and device is not None and not self._cards.admission.pools[device].holders:
                    self._cards.claims.add(self._hold(device))

    def start_what_fits(self) -> None:
        known, now = self.waiting, time.monotonic()
        self._make_shelves()
        self._retry_at = {path: at for path, at in self._retry_at.items() if at > now}
        ready = [path for path in self.inbox.ready() if path not in self._retry_at]
        headers = {path: header for path in ready if (header := self._read(path)) is not None}
        self.waiting = {path: known.get(path, now) for path in headers}
        if not headers:
            return
        # Priority is strict here: admission's ageing is made for waits of seconds.
        paths = sorted(headers, key=lambda path: PRIORITIES.index(headers[path].priority))
        cards, keepers = self._cards, {run.note.keeper.pid for run in self.running}
        with cards.locked():
            cards.look(
                [claim for claim in cards.claims.of_others() if claim.owner.pid not in keepers],
                self._allocated_mb,
            )
            cards.admission.waiting = [self._request(path.name, headers[path].memory_mb) for path in paths]
            admitted, cards.admission.waiting = cards.admission.admit(), []
            for request in admitted:
                path = self._folder / request.id
                if not self._start(path, headers[path], request, now - self.waiting.pop(path)):
                    cards.admission.leave(request)
        for path in self.waiting.keys() - known.keys():
            self._say(f"{path.name} waits: {cards.rooms()}.")

    def stop_all(self) -> None:
        for run in self.running:
            if (process := run.note.keeper.alive()) is not None:
                with contextlib.suppress(psutil.Error):
                    process.terminate()

    def _make_shelves(self) -> None:
        for name, new_name in make_folders(self._folder).items():
            self._say(f"{name} is renamed to {new_name}, as the folder {name}/ needs its name.")

    def _take(self, path: Path) -> JobFiles | None:
        """Move a script to `running/`. One that cannot be moved stays, and holds up no other."""
        try:
            return JobFiles.take(path)
        except FileNotFoundError:
            return None
        except OSError as error:
            self._retry_at[path] = time.monotonic() + _RETRY_S
            self.failed += 1
            self._say(f"{path.name} is left, as it cannot be moved to {RUNNING}/: {error.strerror}.")
            return None

    def _request(self, name: str, memory_mb: float | None) -> Request:
        devices = tuple(self._cards.readings)
        return Request(
            name, "normal", memory_mb or _LEAST_MB, devices, 0, must_fit=True, alone=memory_mb is None
        )

    def _allocated_mb(self, card: Reading) -> float:
        """After its freeze period, a job is taken to have allocated all that it will."""
        thawed_at, total_mb = time.time() - self._settings.claim_freeze_s, 0.0
        for run in self.running:
            if run.request.granted == card.device:
                used_mb = math.inf if run.note.started_at <= thawed_at else run.note.keeper.used_mb(card)
                total_mb += min(used_mb, run.request.memory_mb)
        return total_mb

    def _read(self, path: Path) -> Header | None:
        """A script that can never run is failed."""
        try:
            header = scripts.read_header(path)
            if (problem := self._cards.too_large(header.memory_mb or 0)) is None:
                return header
        except FileNotFoundError:
            return None
        except (ValueError, OSError) as error:
            problem = f"It was not run: {str(error).removesuffix('.')}"
            problem += "" if problem.endswith("?") else "."
        if (job := self._take(path)) is not None:
            self._fail(job, problem)
        return None

    def _start(self, path: Path, header: Header, request: Request, waited_s: float) -> bool:
        card = self._cards.readings[request.granted or ""]
        if not self.inbox.is_unchanged(path) or (job := self._take(path)) is None:
            return False
        settings = self._settings
        store = None if settings.disable else str(paths.store_and_archive(settings, emulated=False)[0])
        orders = supervisor.JobSpec(
            str(self._folder),
            job.name,
            path.name,
            header.priority,
            card.device,
            header.time_limit,
            waited_s,
            store,
        )
        with job.log.open("ab") as log:
            process = subprocess.Popen(
                [sys.executable, "-c", _KEEPER],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=environment_for(card.uuid or "", settings),
                start_new_session=True,
            )
        assert process.stdin is not None
        with process.stdin:  # The keeper does nothing before it has its orders.
            note = RunningInfo(Process.from_pid(process.pid), card.uuid or "", header.memory_mb, time.time())
            job.write_note(note)
            self.running.append(_Running(job, note, request, process, self._claim(card, note)))
            process.stdin.write(json.dumps(orders).encode())
        self._say(f"{job.name} started on {card.device} ({card.name}).")
        return True

    def _claim(self, card: Reading, note: RunningInfo) -> list[Claim]:
        memory_mb, until = (
            note.memory_mb or card.free_mb or 0,
            note.started_at + self._settings.claim_freeze_s,
        )
        made = [Claim(f"job{note.keeper.pid}", note.uuid, memory_mb, until, note.keeper, note.keeper)]
        if self._hold_s:  # One has to outlast the job, or another process could get in before the hold.
            made.append(made[0]._replace(until=math.inf, owner=self._me))
            self._cards.claims.drop(self._hold(card.device))
        for claim in made:
            self._cards.claims.add(claim)
        return made

    def _hold(self, device: str) -> Claim:
        card, until = self._cards.readings[device], time.time() + self._hold_s
        total_mb = self._cards.admission.pools[device].total_mb
        return Claim(f"hold{device[5:]}", card.uuid or "", total_mb, until, self._me, None)

    def _bury(self, job: JobFiles) -> None:
        """Its keeper has ended."""
        if (shelf := job.shelf()) == RUNNING:
            if (note := job.note()) is not None and note.script is not None and note.script.alive():
                signal_group(note.script.pid, signal.SIGKILL)
            self._fail(job, _INTERRUPTED)
        else:
            self.failed += shelf != DONE
            self._say(
                f"{job.name} is done."
                if shelf == DONE
                else f"{job.name} failed. See {FAILED}/{job.log.name}."
            )

    def _fail(self, job: JobFiles, why: str) -> None:
        job.put_away(FAILED, why)
        self.failed += 1
        self._say(f"{job.name} failed. {why}")
