"""`gpu-dash jobs`: runs the scripts that are put in a folder. The `jobs` package does the work."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import time
from pathlib import Path

from ..config.settings import DEFAULT_SLOTS, Settings
from ..errors import GPUDashError
from ..jobs.scheduler import JobScheduler
from ..jobs.supervisor import catch_signals
from ..scheduling.gpu_picker import POLL_S, GPUPicker
from . import common
from .common import say

_GIVE_UP_S = 5
"""With --once, how long to wait for a script that is empty or open for writing.

The script is skipped if it does not change for this long.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="the folder to watch for scripts")
    parser.add_argument(
        "--gpus", metavar="LIST", help="indices or UUIDs, such as 0,2 (default: all that are visible)"
    )
    parser.add_argument(
        "--once", action="store_true", help="exit when the folder is empty, with status 1 if a job failed"
    )
    help_text = "keep an idle GPU claimed for this long, for the next job"
    parser.add_argument("--hold", type=common.seconds, default=0, metavar="SECONDS", help=help_text)
    parser.set_defaults(run=_jobs)


def _jobs(arguments: argparse.Namespace) -> int:
    import filelock

    folder, settings = Path(os.path.abspath(arguments.folder)), Settings()
    if os.name != "posix":
        raise GPUDashError("Jobs need process groups, so this needs Linux, WSL or a container.")
    if not folder.is_dir():
        raise GPUDashError(f"There is no folder {folder}.")
    only = None if arguments.gpus is None else [name.strip() for name in arguments.gpus.split(",")]
    picker = GPUPicker(settings, only, settings.max_concurrent or DEFAULT_SLOTS)
    try:
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(filelock.FileLock(folder / ".gpu-dash.lock", timeout=0))
            except filelock.Timeout:
                raise GPUDashError(f"Another `gpu-dash jobs` is already running {folder}.") from None
            say(f"Running the scripts of {folder} on {', '.join(picker.readings)}.")
            return _run_until_stopped(
                JobScheduler(folder, picker, settings, arguments.hold, say), arguments.once
            )
    except OSError as error:
        raise GPUDashError(
            f"{error}. Jobs that are running go on, and the next `gpu-dash jobs` takes them over."
        ) from None


def _run_until_stopped(scheduler: JobScheduler, once: bool) -> int:
    """Run jobs until a signal arrives or, with `once`, until no jobs are left. Return the exit status."""
    stop_signals = catch_signals(signal.SIGINT, signal.SIGTERM)
    scheduler.take_over()
    while not stop_signals:
        scheduler.reap()
        scheduler.start_what_fits()
        unready = scheduler.inbox.unready()
        is_idle = not (scheduler.running or scheduler.waiting)
        if once and is_idle and all(unchanged_s >= _GIVE_UP_S for unchanged_s in unready.values()):
            for path in unready:
                say(f"{path.name} is left, as it is empty or still open for writing.")
            return 1 if scheduler.failed or unready else 0
        time.sleep(POLL_S)
    scheduler.stop_all()
    while scheduler.running:
        time.sleep(POLL_S)
        scheduler.reap()
    return 128 + stop_signals[0]
