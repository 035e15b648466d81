"""`gpu-dash jobs`."""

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
from ..scheduling.gpu_picker import POLL_S, GPUPicker
from . import common as shared
from .common import say

_GIVE_UP_S = 5
"""With --once, how long a script that is empty or held open may go unchanged before it is left."""


def add(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="where scripts are dropped")
    parser.add_argument(
        "--gpus", metavar="LIST", help="indices or UUIDs, such as 0,2 (default: all that are visible)"
    )
    parser.add_argument(
        "--once", action="store_true", help="exit when the folder is empty; with 1 if a job failed"
    )
    hold = "keep an idle card claimed for this long, for the next job"
    parser.add_argument("--hold", type=shared.seconds, default=0, metavar="SECONDS", help=hold)
    parser.set_defaults(run=_jobs)


def _jobs(arguments: argparse.Namespace) -> int:
    import filelock

    folder, settings = Path(os.path.abspath(arguments.folder)), Settings()
    if os.name != "posix":
        raise GPUDashError("Jobs need process groups, so this needs Linux, WSL or a container.")
    if not folder.is_dir():
        raise GPUDashError(f"There is no folder {folder}.")
    only = None if arguments.gpus is None else [name.strip() for name in arguments.gpus.split(",")]
    cards = GPUPicker(settings, only, settings.max_concurrent or DEFAULT_SLOTS)
    try:
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(filelock.FileLock(folder / ".gpu-dash.lock", timeout=0))
            except filelock.Timeout:
                raise GPUDashError(f"Another `gpu-dash jobs` is already running {folder}.") from None
            say(f"Running the scripts of {folder} on {', '.join(cards.readings)}.")
            return _loop(JobScheduler(folder, cards, settings, arguments.hold, say), arguments.once)
    except OSError as error:
        raise GPUDashError(
            f"{error}. Jobs that are running go on, and the next runner takes them over."
        ) from None


def _loop(runner: JobScheduler, once: bool) -> int:
    stops: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: stops.append(number))
    runner.take_over()
    while not stops:
        runner.reap()
        runner.start_what_fits()
        unready = runner.inbox.unready()
        if (
            once
            and not runner.running
            and not runner.waiting
            and min(unready.values(), default=_GIVE_UP_S) >= _GIVE_UP_S
        ):
            for path in unready:
                say(f"{path.name} is left, as it is empty or still open for writing.")
            return 1 if runner.failed or unready else 0
        time.sleep(POLL_S)
    runner.stop_all()
    while runner.running:
        time.sleep(POLL_S)
        runner.reap()
    return 128 + stops[0]
