"""The process that sees one job through: its time limit, its record and its shelf.

It needs nothing more from the runner once it has its orders, so a job outlasts a runner that crashes.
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

GRACE_S = 5.0
_LOOK_EVERY_S = 0.25


class JobSpec(NamedTuple):
    folder: str
    name: str
    dropped_as: str
    priority: Priority
    device: str
    time_limit: float | None
    waited_s: float
    store: str | None


class _End(NamedTuple):
    outcome: Outcome
    error_type: str | None
    why: str
    peak_mb: float | None = None


def main() -> None:
    stops: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: stops.append(number))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it were ignored, the kernel would reap the script.
    if not (text := sys.stdin.read()):
        return  # The runner died before it had noted us, and its successor will fail the job.
    orders = JobSpec(*json.loads(text))
    job, began = JobFiles(Path(orders.folder), orders.name), time.monotonic()
    job.say(f"Started on {orders.device}, {os.environ['CUDA_VISIBLE_DEVICES']}.")
    try:
        end = _run(job, orders.time_limit or math.inf, stops)
    except (OSError, ValueError) as error:
        end = _End("error", type(error).__name__, f"It could not be started: {error}.")
    run_s = time.monotonic() - began
    try:
        _record(orders, end, run_s)
    except Exception as error:
        job.say(f"It is missing from the history: {error}.")
    job.put_away(DONE if end.outcome == "ok" else FAILED, f"{end.why} It ran for {run_s:.1f} s.")


def _run(job: JobFiles, limit_s: float, stops: list[int]) -> _End:
    if stops:
        return _End("cancelled", "CallCancelled", "It was stopped by a signal.")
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
            if (note := job.note()) is not None:
                job.write_note(note._replace(script=script))
        while not stops and (left_s := deadline - time.monotonic()) > 0:
            if has_ended := wait_for_exit(process.pid, min(_LOOK_EVERY_S, left_s)):
                break
            peak_mb = max([peak_mb, *map(script.used_mb, nvml.visible_cards())])
        if not has_ended:
            signal_group(process.pid, signal.SIGTERM)
            wait_for_exit(process.pid, GRACE_S)
    finally:
        signal_group(process.pid, signal.SIGKILL)  # What it leaves running would keep the card.
        status = process.wait()
    if has_ended:
        return _ended(status)._replace(peak_mb=peak_mb or None)
    if stops:
        return _End("cancelled", "CallCancelled", "It was stopped by a signal.", peak_mb or None)
    why = (
        f"It ran past its {limit_s:g} s time limit and was stopped. Raise it with time_limit=… in its header."
    )
    return _End("time_limit", "TimeLimitExceeded", why, peak_mb or None)


def _command(job: JobFiles) -> list[str]:
    """Return the job's command. A shell cannot read Windows line ends, so it gets a copy without them."""
    *interpreter, script = scripts.command_for(job.script) or [str(job.script)]
    if scripts.is_shell(interpreter) and scripts.has_crlf(job.script):
        job.unix_copy.write_bytes(job.script.read_bytes().replace(b"\r\n", b"\n"))
        job.say("It has Windows line ends (CRLF), so a copy with Unix line ends is run.")
        script = str(job.unix_copy)
    return [*interpreter, script]


def _ended(status: int) -> _End:
    if status < 0:
        return _End("worker_died", "WorkerDied", f"It was killed: {signal.strsignal(-status)}.")
    return (
        _End("error", f"exit status {status}", f"It exited with status {status}.")
        if status
        else _End("ok", None, "Done.")
    )


def _record(orders: JobSpec, end: _End, run_s: float) -> None:
    if orders.store is None:
        return
    record = CallRecord(
        id=os.urandom(8).hex(),
        function=JOB_PREFIX + orders.dropped_as.encode(errors="replace").decode(),
        outcome=end.outcome,
        priority=orders.priority,
        device=orders.device,
        started_at=time.time() - run_s - orders.waited_s,
        wait_s=orders.waited_s,
        run_s=run_s,
        peak_memory_mb=end.peak_mb,
        error_type=end.error_type,
    )
    with contextlib.closing(Store(Path(orders.store))) as store:
        store.add(Batch([StoredCall.from_record(record, orders.time_limit or math.inf)]))
