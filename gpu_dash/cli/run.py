"""`gpu-dash run`: waits for a GPU with enough free memory, then runs a command on it.

The command replaces this process with `exec`, so signals, the terminal and the exit status need no
forwarding.
"""

from __future__ import annotations

import argparse
import errno
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial

from ..config.settings import Settings
from ..errors import GPUDashError, ResourcesUnavailable
from ..scheduling.gpu_picker import POLL_S, GPUPicker, environment_for
from . import common
from .common import say

_NOT_RUN, _CANNOT_RUN, _NOT_FOUND = 125, 126, 127
"""The exit statuses for when `gpu-dash run` cannot start the command. `env` and `timeout` use the same."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --memory-mb N [--wait SECONDS] [--cpu-fallback] -- COMMAND..."
    parser.add_argument(
        "--memory-mb",
        type=common.megabytes,
        required=True,
        metavar="N",
        help="the VRAM that the command needs",
    )
    help_text = "the longest wait (default: no limit, or 0 with --cpu-fallback)"
    parser.add_argument("--wait", type=common.seconds, metavar="SECONDS", help=help_text)
    parser.add_argument(
        "--cpu-fallback", action="store_true", help="run the command on the CPU if no GPU is available"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND")
    parser.set_defaults(run=partial(_run, parser))


def _run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        parser.error("give the command after --")
    if shutil.which(command[0]) is None:  # Check now, rather than fail after hours of waiting.
        exists = os.path.exists(command[0])
        say(f"{command[0]}: {'it is not executable' if exists else 'no such command'}.")
        return _CANNOT_RUN if exists else _NOT_FOUND
    wait_s = arguments.wait if arguments.wait is not None else 0 if arguments.cpu_fallback else math.inf
    try:
        settings = Settings()
        uuid = _wait_for_gpu(settings, arguments.memory_mb, wait_s)
    except GPUDashError as error:
        if not (arguments.cpu_fallback and isinstance(error, ResourcesUnavailable)):
            say(str(error))
            return _NOT_RUN
        say(f"{error} It runs on the CPU.")
        uuid = ""
    return _exec_command(command, environment_for(uuid, settings))


def _wait_for_gpu(settings: Settings, memory_mb: float, wait_s: float) -> str:
    """Wait until a GPU has enough free memory, claim that memory, and return the GPU's UUID."""
    picker, deadline, has_announced_wait = GPUPicker(settings), time.monotonic() + wait_s, False
    if problem := picker.too_large(memory_mb):
        raise ResourcesUnavailable(problem)
    while (claimed := picker.try_to_claim("run", memory_mb, settings.claim_freeze_s)) is None:
        if time.monotonic() >= deadline:
            raise ResourcesUnavailable(
                f"No GPU had room for {memory_mb:,g} MB within {wait_s:g} s: {picker.describe_free_memory()}."
            )
        if not has_announced_wait:
            has_announced_wait = True
            say(f"Waiting for {memory_mb:,g} MB: {picker.describe_free_memory()}.")
        time.sleep(POLL_S)
    gpu, claim = claimed
    say(f"Running on {gpu.device} ({gpu.name}, {claim.uuid}).")
    return claim.uuid


def _exec_command(command: list[str], environment: dict[str, str]) -> int:
    """Replace this process with the command. Returns an exit status only on failure, or on Windows."""
    try:
        if sys.platform == "win32":  # Windows has no `exec` that keeps the same process.
            return subprocess.call(command, env=environment)
        # Python ignores these signals. Restore their defaults, or the command would ignore them too.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        try:
            os.execvpe(command[0], command, environment)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            # Run a script that has no `#!` line with sh, as `env` does.
            os.execvpe("sh", ["sh", shutil.which(command[0]) or "", *command[1:]], environment)
    except OSError as error:
        say(f"{command[0]}: {error.strerror}.")
        return _CANNOT_RUN
