"""Starts the scripts of a jobs folder when a GPU has enough free memory, and notices when they end.

Each job runs under its own supervisor process, so jobs keep running if the scheduler crashes.
"""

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

_MIN_FREE_MB = 1024
"""The free VRAM that a job needs if its header has no `memory_mb`. Such a job also gets a GPU to itself."""
_RETRY_S = 60
"""How long to wait before retrying a script that could not be moved."""
_SUPERVISOR_PROGRAM = f"""import sys
sys.path[:] = [*filter(None, sys.path), {str(Path(__file__).parents[2])!r}]
from {supervisor.__name__} import main
main()"""
"""The program that starts a supervisor.

It removes the working directory from `sys.path`, because that could be the jobs folder, where a script could
be imported in place of a module with the same name.
"""
_INTERRUPTED_MESSAGE = (
    "It was interrupted, as the machine or the process that watched it went down. It may have done some "
    "or all of its work, so it is not run again. To run it again, move it back to the folder."
)


@dataclass
class _RunningJob:
    job: JobFiles
    info: RunningInfo
    request: Request
    process: subprocess.Popen[bytes] | None = None
    """The supervisor process, or `None` if an earlier scheduler started the job."""
    claims: Sequence[Claim] = ()


class JobScheduler:
    """Runs the jobs of one folder. The caller calls `reap` and `start_what_fits` in a loop."""

    def __init__(
        self, folder: Path, picker: GPUPicker, settings: Settings, hold_s: float, say: Callable[[str], None]
    ) -> None:
        self.inbox = Inbox(folder)
        self.running: list[_RunningJob] = []
        self.waiting: dict[Path, float] = {}
        """When each script began to wait for a GPU."""
        self.failed = 0
        """How many jobs have failed, or could not be moved."""
        self._retry_at: dict[Path, float] = {}
        self._folder = folder
        self._picker = picker
        self._settings = settings
        self._hold_s = hold_s
        self._say = say
        self._this_process = Process.from_pid(os.getpid())

    def take_over(self) -> None:
        """Take over the jobs that an earlier scheduler left in `running/`.

        A job whose supervisor process is gone is moved to `failed/`.
        """
        self._make_folders()
        for job in JobFiles.running(self._folder):
            if (info := job.read_info()) is None or not info.supervisor.alive():
                self._report_end(job)
                continue
            request = self._request(job.name, info.memory_mb)
            request.granted = next(
                (d for d, gpu in self._picker.readings.items() if gpu.uuid == info.uuid), None
            )
            if request.granted is not None:
                self._picker.admission.pools[request.granted].holders.append(request)
            self.running.append(_RunningJob(job, info, request))
            self._say(f"{job.name} is still running.")

    def reap(self) -> None:
        """Report the jobs that have ended, and release their slots and claims."""
        for run in list(self.running):
            if run.info.supervisor.alive() if run.process is None else run.process.poll() is None:
                continue
            self.running.remove(run)
            self._picker.admission.leave(run.request)
            self._report_end(run.job)
            with self._picker.locked():
                for claim in run.claims:
                    self._picker.claims.drop(claim)
                device = run.request.granted
                if self._hold_s and device is not None and not self._picker.admission.pools[device].holders:
                    self._picker.claims.add(self._hold_claim(device))

    def start_what_fits(self) -> None:
        """Start the waiting scripts that fit on a GPU, highest priority first and then oldest first."""
        already_waiting, now = self.waiting, time.monotonic()
        self._make_folders()
        self._retry_at = {path: at for path, at in self._retry_at.items() if at > now}
        ready = [path for path in self.inbox.ready() if path not in self._retry_at]
        headers = {path: header for path in ready if (header := self._read_header(path)) is not None}
        self.waiting = {path: already_waiting.get(path, now) for path in headers}
        if not headers:
            return
        # Sort strictly by priority. The queue normally raises a request's priority as it waits, but that rule
        # is designed for waits of seconds, and jobs can wait for hours.
        in_order = sorted(headers, key=lambda path: PRIORITIES.index(headers[path].priority))
        picker, supervisor_pids = self._picker, {run.info.supervisor.pid for run in self.running}
        with picker.locked():
            picker.refresh(
                [claim for claim in picker.claims.read_others() if claim.owner.pid not in supervisor_pids],
                self._allocated_mb,
            )
            picker.admission.waiting = [
                self._request(path.name, headers[path].memory_mb) for path in in_order
            ]
            admitted, picker.admission.waiting = picker.admission.admit(), []
            for request in admitted:
                path = self._folder / request.id
                if not self._start(path, headers[path], request, now - self.waiting.pop(path)):
                    picker.admission.leave(request)
        for path in self.waiting.keys() - already_waiting.keys():
            self._say(f"{path.name} waits: {picker.describe_free_memory()}.")

    def stop_all(self) -> None:
        for run in self.running:
            if (process := run.info.supervisor.alive()) is not None:
                with contextlib.suppress(psutil.Error):
                    process.terminate()

    def _make_folders(self) -> None:
        for name, new_name in make_folders(self._folder).items():
            self._say(f"{name} is renamed to {new_name}, as the folder {name}/ needs its name.")

    def _take(self, path: Path) -> JobFiles | None:
        """Move a script to `running/`. If that fails, return `None`, so that other scripts can still run."""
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
        devices = tuple(self._picker.readings)
        return Request(
            name, "normal", memory_mb or _MIN_FREE_MB, devices, 0, must_fit=True, alone=memory_mb is None
        )

    def _allocated_mb(self, gpu: Reading) -> float:
        """Return how much of their requested memory the running jobs have allocated on the GPU.

        After `claim_freeze_s`, a job is assumed to have allocated all that it ever will.
        """
        freeze_cutoff, total_mb = time.time() - self._settings.claim_freeze_s, 0.0
        for run in self.running:
            if run.request.granted == gpu.device:
                used_mb = (
                    math.inf if run.info.started_at <= freeze_cutoff else run.info.supervisor.used_mb(gpu)
                )
                total_mb += min(used_mb, run.request.memory_mb)
        return total_mb

    def _read_header(self, path: Path) -> Header | None:
        """Return the script's header, or `None`. A script that can never run is moved to `failed/`."""
        try:
            header = scripts.read_header(path)
            if (problem := self._picker.too_large(header.memory_mb or 0)) is None:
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
        """Start the script under a new supervisor.

        Return False if the script has changed or cannot be moved.
        """
        gpu = self._picker.readings[request.granted or ""]
        if not self.inbox.is_unchanged(path) or (job := self._take(path)) is None:
            return False
        settings = self._settings
        store = None if settings.disable else str(paths.store_and_archive(settings, emulated=False)[0])
        spec = supervisor.JobSpec(
            str(self._folder),
            job.name,
            path.name,
            header.priority,
            gpu.device,
            header.time_limit,
            waited_s,
            store,
        )
        with job.log.open("ab") as log:
            process = subprocess.Popen(
                [sys.executable, "-c", _SUPERVISOR_PROGRAM],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=environment_for(gpu.uuid or "", settings),
                start_new_session=True,
            )
        assert process.stdin is not None
        # The supervisor starts the script only after it reads its `JobSpec`. Save the `RunningInfo` first, so
        # that no script runs without it.
        with process.stdin:
            info = RunningInfo(Process.from_pid(process.pid), gpu.uuid or "", header.memory_mb, time.time())
            job.write_info(info)
            self.running.append(_RunningJob(job, info, request, process, self._claim(gpu, info)))
            process.stdin.write(json.dumps(spec).encode())
        self._say(f"{job.name} started on {gpu.device} ({gpu.name}).")
        return True

    def _claim(self, gpu: Reading, info: RunningInfo) -> list[Claim]:
        """Claim GPU memory for a job that is starting, and return the claims."""
        memory_mb = info.memory_mb or gpu.free_mb or 0
        until = info.started_at + self._settings.claim_freeze_s
        new_claims = [
            Claim(f"job{info.supervisor.pid}", info.uuid, memory_mb, until, info.supervisor, info.supervisor)
        ]
        if self._hold_s:
            # The scheduler owns this second claim, so it stays after the job ends. Without it, another
            # process could take the GPU before the `--hold` claim is added.
            new_claims.append(new_claims[0]._replace(until=math.inf, owner=self._this_process))
            self._picker.claims.drop(self._hold_claim(gpu.device))
        for claim in new_claims:
            self._picker.claims.add(claim)
        return new_claims

    def _hold_claim(self, device: str) -> Claim:
        """Return the claim with which `--hold` keeps a whole idle GPU for the next job."""
        gpu, until = self._picker.readings[device], time.time() + self._hold_s
        total_mb = self._picker.admission.pools[device].total_mb
        return Claim(
            f"hold{device.removeprefix('cuda:')}", gpu.uuid or "", total_mb, until, self._this_process, None
        )

    def _report_end(self, job: JobFiles) -> None:
        """Report the result of a job whose supervisor has ended.

        If the job is still in `running/`, the supervisor died. Then the script is killed and the job fails.
        """
        if (state := job.state()) == RUNNING:
            if (info := job.read_info()) is not None and info.script is not None and info.script.alive():
                signal_group(info.script.pid, signal.SIGKILL)
            self._fail(job, _INTERRUPTED_MESSAGE)
        elif state == DONE:
            self._say(f"{job.name} is done.")
        else:
            self.failed += 1
            self._say(f"{job.name} failed. See {FAILED}/{job.log.name}.")

    def _fail(self, job: JobFiles, why: str) -> None:
        job.finish(FAILED, why)
        self.failed += 1
        self._say(f"{job.name} failed. {why}")
