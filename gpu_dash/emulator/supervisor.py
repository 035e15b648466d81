"""Runs the scheduler and the app, and sees to it that nothing outlives them."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time

import psutil

from ..environment import EMULATOR_VARIABLE, REAL_CARD_VARIABLE
from . import offload
from .scheduler import Rules, Scheduler
from .server import Server

_STOP_GRACE_S = 5.0

# If this process is killed outright, its end of the pipe closes, and the reaper ends the app's group.
_REAPER = """
import os, signal, sys
group = sys.stdin.read()
if group.strip().isdigit():
    try:
        os.killpg(int(group), signal.SIGKILL)
    except ProcessLookupError:
        pass
"""


def run(rules: Rules, app: list[str]) -> int:
    """Run `app`, the arguments that one would give to Python, and return its exit status."""
    if not rules.cards:
        return _supervise(rules, app, {"CUDA_VISIBLE_DEVICES": ""})
    with offload.safe_variables() as variables:
        return _supervise(rules, app, variables | {REAL_CARD_VARIABLE: "1"})


def _supervise(rules: Rules, app: list[str], device_variables: dict[str, str]) -> int:
    server = Server(Scheduler(rules))
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    device = ", ".join(rules.cards[: rules.gpus or 1]) or "the CPU"
    cold_start = f"{'extra ' if rules.cards else ''}cold start {rules.cold_start_s:g} s"
    variables = _environment(rules, server.url) | device_variables
    print(
        f"* Emulating ZeroGPU on {device}: GPUs {rules.gpus}, {cold_start}, "
        f"{rules.tier} visitor with {rules.daily_s:,.10g} s of quota",
        file=sys.stderr,
    )
    reaper = [sys.executable, "-I", "-S", "-c", _REAPER]
    with subprocess.Popen(reaper, stdin=subprocess.PIPE, bufsize=0, start_new_session=True) as lifeline:
        assert lifeline.stdin is not None
        command = [sys.executable, "-m", f"{__package__}.bootstrap", *app]
        process = subprocess.Popen(command, env=variables, start_new_session=True)
        lifeline.stdin.write(b"%d" % process.pid)
        status = _wait(process)
    return status if status >= 0 else 128 - status


def _environment(rules: Rules, url: str) -> dict[str, str]:
    direct = ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy") or os.environ.get("NO_PROXY")]))
    dropped = ("SPACES_ZERO_GPU", REAL_CARD_VARIABLE)
    inherited = {name: value for name, value in os.environ.items() if name not in dropped}
    return inherited | {
        EMULATOR_VARIABLE: str(rules.cold_start_s),
        "SPACES_ZERO_DEVICE_API_URL": url,
        "PYTHONUNBUFFERED": "1",
        "NO_PROXY": direct,
        "no_proxy": direct,
    }


def _wait(process: subprocess.Popen[bytes]) -> int:
    """Pass signals on, give the app a moment to act on them, and then kill all that it started."""
    signalled_at: list[float] = []

    def pass_on(number: int, _frame: object) -> None:
        signalled_at.append(time.monotonic())
        process.send_signal(number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, pass_on)
    app = psutil.Process(process.pid)
    family: set[psutil.Process] = set()
    while process.poll() is None and not (
        signalled_at and time.monotonic() > signalled_at[0] + _STOP_GRACE_S
    ):
        # Noted as it goes, as some may leave the group, and orphans cannot be traced.
        with contextlib.suppress(psutil.Error):
            family = {member for member in family if member.is_running()} | set(app.children(recursive=True))
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0.5)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    for member in family:
        with contextlib.suppress(psutil.Error):
            member.kill()
    return process.wait()
