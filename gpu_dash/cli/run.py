"""`gpu-dash run`. It becomes the command, so signals, the terminal and the exit status need no relay."""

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

from ..config.settings import Settings
from ..errors import GPUDashError, ResourcesUnavailable
from ..scheduling.gpu_picker import POLL_S, GPUPicker, environment_for
from . import common as shared
from .common import say

_NOT_RUN, _CANNOT_RUN, _NOT_FOUND = 125, 126, 127
"""As `env` and `timeout` have them, which keeps ours apart from the command's."""


def add(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --memory-mb N [--wait SECONDS] [--cpu-fallback] -- COMMAND..."
    parser.add_argument(
        "--memory-mb", type=shared.megabytes, required=True, metavar="N", help="the VRAM that it needs"
    )
    wait = "the longest wait (default: no limit, or 0 with --cpu-fallback)"
    parser.add_argument("--wait", type=shared.seconds, metavar="SECONDS", help=wait)
    parser.add_argument("--cpu-fallback", action="store_true", help="run it with no GPU if none can be had")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND")
    parser.set_defaults(run=lambda arguments: _run(parser, arguments))


def _run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    command = arguments.command[arguments.command[:1] == ["--"] :]
    if not command:
        parser.error("give the command after --")
    if shutil.which(command[0]) is None:  # Now, and not after hours of waiting.
        exists = os.path.exists(command[0])
        say(f"{command[0]}: {'it is not executable' if exists else 'no such command'}.")
        return _CANNOT_RUN if exists else _NOT_FOUND
    wait_s = arguments.wait if arguments.wait is not None else 0 if arguments.cpu_fallback else math.inf
    try:
        settings = Settings()
        uuid = _wait_for_card(settings, arguments.memory_mb, wait_s)
    except GPUDashError as error:
        if not (arguments.cpu_fallback and isinstance(error, ResourcesUnavailable)):
            say(str(error))
            return _NOT_RUN
        say(f"{error} It runs on the CPU.")
        uuid = ""
    return _become(command, environment_for(uuid, settings))


def _wait_for_card(settings: Settings, memory_mb: float, wait_s: float) -> str:
    cards, give_up_at, has_said = GPUPicker(settings), time.monotonic() + wait_s, False
    if problem := cards.too_large(memory_mb):
        raise ResourcesUnavailable(problem)
    while (claimed := cards.try_to_claim("run", memory_mb, settings.claim_freeze_s)) is None:
        if time.monotonic() >= give_up_at:
            raise ResourcesUnavailable(
                f"No GPU had room for {memory_mb:,g} MB within {wait_s:g} s: {cards.rooms()}."
            )
        if not has_said:
            has_said = True
            say(f"Waiting for {memory_mb:,g} MB: {cards.rooms()}.")
        time.sleep(POLL_S)
    card, claim = claimed
    say(f"Running on {card.device} ({card.name}, {claim.uuid}).")
    return claim.uuid


def _become(command: list[str], environment: dict[str, str]) -> int:
    try:
        if sys.platform == "win32":  # It has no exec that keeps the process.
            return subprocess.call(command, env=environment)
        for number in (
            signal.SIGPIPE,
            signal.SIGXFSZ,
        ):  # Python ignores them, which the command would inherit.
            signal.signal(number, signal.SIG_DFL)
        try:
            os.execvpe(command[0], command, environment)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            os.execvpe(
                "sh", ["sh", shutil.which(command[0]) or "", *command[1:]], environment
            )  # As `env` does.
    except OSError as error:
        say(f"{command[0]}: {error.strerror}.")
        return _CANNOT_RUN
