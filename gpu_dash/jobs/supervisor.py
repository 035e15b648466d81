"""The supervisor process, which runs one job and enforces its time limit.

When the job ends, the supervisor adds it to the history, and moves its files to `done/` or `failed/`.

The supervisor reads a `JobSpec` from stdin and needs nothing else from the scheduler, so a job survives a
scheduler crash.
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
from pathlib import Path
from typing import NamedTuple

from ..core.records import JOB_PREFIX, CallRecord, Outcome, Priority
from ..devices import nvml
from ..history import Store, StoredCall
from ..history.rows import Batch
from ..runners.workers.signalling import signal_group, wait_for_exit
from ..scheduling.claims import Process
from . import scripts
from .job_files import DONE, FAILED, JobFiles

_GRACE_S = 5.0
"""How long a script has to exit after SIGTERM, before it is killed."""
_POLL_S = 0.25


class JobSpec(NamedTuple):
    """What the scheduler tells a supervisor about its job."""

    folder: str
    name: str
    original_name: str
    """The script's file name in the jobs folder. `name` differs if that name was taken or too long."""
    priority: Priority
    device: str
    time_limit: float | None
    waited_s: float
    store: str | None
    """The path of the history store, or `None` to record nothing."""


class _JobResult(NamedTuple):
    outcome: Outcome
    error_type: str | None
    why: str
    peak_mb: float | None = None


_CANCELLED = _JobResult("cancelled", "CallCancelled", "It was stopped by a signal.")


def catch_signals(*numbers: int) -> list[int]:
    """Return a list to which each of these signals is added as it arrives, in place of its usual effect."""
    arrived: list[int] = []
    for number in numbers:
        signal.signal(number, lambda number, _: arrived.append(number))
    return arrived


def main() -> None:
    stop_signals = catch_signals(signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
    # If SIGCHLD were ignored, Linux would reap the script, and its exit status would be lost.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if not (text := sys.stdin.read()):
        return  # The scheduler died before it sent the JobSpec. The next scheduler will fail the job.
    spec = JobSpec(*json.loads(text))
    job, began = JobFiles(Path(spec.folder), spec.name), time.monotonic()
    job.write_log(f"Started on {spec.device}, {os.environ['CUDA_VISIBLE_DEVICES']}.")
    try:
        result = _run(job, spec.time_limit or math.inf, stop_signals)
    except (OSError, ValueError) as error:
        result = _JobResult("error", type(error).__name__, f"It could not be started: {error}.")
    run_s = time.monotonic() - began
    try:
        _record_in_history(spec, result, run_s)
    except Exception as error:
        job.write_log(f"It is missing from the history: {error}.")
    job.finish(DONE if result.outcome == "ok" else FAILED, f"{result.why} It ran for {run_s:.1f} s.")


def _run(job: JobFiles, limit_s: float, stop_signals: list[int]) -> _JobResult:
    """Run the script until it exits, reaches its time limit, or a signal is added to `stop_signals`."""
    if stop_signals:
        return _CANCELLED
    with job.log.open("ab") as log:
        process = subprocess.Popen(
            _command(job),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
            start_new_session=True,
        )
    deadline, script, peak_mb = time.monotonic() + limit_s, Process.from_pid(process.pid), 0.0
    has_ended = False
    try:
        with contextlib.suppress(OSError):
            if (info := job.read_info()) is not None:
                job.write_info(info._replace(script=script))
        while not stop_signals and (left_s := deadline - time.monotonic()) > 0:
            if has_ended := wait_for_exit(process.pid, min(_POLL_S, left_s)):
                break
            peak_mb = max([peak_mb, *map(script.used_mb, nvml.visible_gpus())])
        if not has_ended:
            signal_group(process.pid, signal.SIGTERM)
            wait_for_exit(process.pid, _GRACE_S)
    finally:
        signal_group(process.pid, signal.SIGKILL)  # Leftover subprocesses would keep using the GPU.
        status = process.wait()
    if has_ended:
        return _result_from_status(status)._replace(peak_mb=peak_mb or None)
    if stop_signals:
        return _CANCELLED._replace(peak_mb=peak_mb or None)
    why = (
        f"It ran past its {limit_s:g} s time limit and was stopped. Raise it with time_limit=… in its header."
    )
    return _JobResult("time_limit", "TimeLimitExceeded", why, peak_mb or None)


def _command(job: JobFiles) -> list[str]:
    """Return the job's command.

    A shell cannot read Windows line endings, so a shell script that has them is run from a copy with Unix
    line endings.
    """
    *interpreter, script = scripts.command_for(job.script) or [str(job.script)]
    if scripts.is_shell(interpreter) and scripts.has_crlf(job.script):
        job.unix_copy.write_bytes(job.script.read_bytes().replace(b"\r\n", b"\n"))
        job.write_log("It has Windows line ends (CRLF), so a copy with Unix line ends is run.")
        script = str(job.unix_copy)
    return [*interpreter, script]


def _result_from_status(status: int) -> _JobResult:
    if status < 0:
        return _JobResult("worker_died", "WorkerDied", f"It was killed: {signal.strsignal(-status)}.")
    if status > 0:
        return _JobResult("error", f"exit status {status}", f"It exited with status {status}.")
    return _JobResult("ok", None, "Done.")


def _record_in_history(spec: JobSpec, result: _JobResult, run_s: float) -> None:
    if spec.store is None:
        return
    record = CallRecord(
        id=os.urandom(8).hex(),
        function=JOB_PREFIX + spec.original_name.encode(errors="replace").decode(),
        outcome=result.outcome,
        priority=spec.priority,
        device=spec.device,
        started_at=time.time() - run_s - spec.waited_s,
        wait_s=spec.waited_s,
        run_s=run_s,
        peak_memory_mb=result.peak_mb,
        error_type=result.error_type,
    )
    with contextlib.closing(Store(Path(spec.store))) as store:
        store.add(Batch([StoredCall.from_record(record, spec.time_limit or math.inf)]))
