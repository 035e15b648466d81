"""Runs the emulated scheduler and the app, and kills all of the app's processes when the emulator ends."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time

import psutil

from ..core.environment import EMULATOR_VARIABLE, REAL_GPU_VARIABLE
from . import offload
from .scheduler import Rules, Scheduler
from .server import Server

_STOP_GRACE_S = 5.0

# If the emulator is killed, this subprocess sees its stdin close and kills the app's process group.
_REAPER = """
import os, signal, sys
group = sys.stdin.read()
if group.strip().isdigit() and int(group) > 1:
    try:
        os.killpg(int(group), signal.SIGKILL)
    except ProcessLookupError:
        pass
"""


def run(rules: Rules, app: list[str]) -> int:
    """Run the app and return its exit status. `app` is the arguments that would follow `python`."""
    if not rules.gpu_uuids:
        return _supervise(rules, app, {"CUDA_VISIBLE_DEVICES": ""})
    with offload.safe_variables() as variables:
        return _supervise(rules, app, variables | {REAL_GPU_VARIABLE: "1"})


def _supervise(rules: Rules, app: list[str], device_variables: dict[str, str]) -> int:
    server = Server(Scheduler(rules))
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    device = ", ".join(rules.gpu_uuids[: rules.gpus or 1]) or "the CPU"
    cold_start = f"{'extra ' if rules.gpu_uuids else ''}cold start {rules.cold_start_s:g} s"
    variables = _environment(rules, server.url) | device_variables
    print(
        f"* Emulating ZeroGPU on {device}: GPUs {rules.gpus}, {cold_start}, "
        f"{rules.tier} visitor with {rules.daily_s:,.10g} s of quota",
        file=sys.stderr,
    )
    # If SIGCHLD were ignored, Linux would reap the app, and its exit status would be lost.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    reaper_command = [sys.executable, "-I", "-S", "-c", _REAPER]
    with subprocess.Popen(reaper_command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True) as reaper:
        assert reaper.stdin is not None
        command = [sys.executable, "-m", f"{__package__}.bootstrap", *app]
        process = subprocess.Popen(command, env=variables, start_new_session=True)
        reaper.stdin.write(b"%d" % process.pid)
        _wait_and_clean_up(process)
        with contextlib.suppress(BrokenPipeError):
            # Tell the `_REAPER` subprocess to kill nothing, because the app's pid may soon be reused.
            reaper.stdin.write(b" ended")
        status = process.wait()
    return status if status >= 0 else 128 - status


def _environment(rules: Rules, url: str) -> dict[str, str]:
    no_proxy = ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy") or os.environ.get("NO_PROXY")]))
    dropped = ("SPACES_ZERO_GPU", REAL_GPU_VARIABLE)
    inherited = {name: value for name, value in os.environ.items() if name not in dropped}
    return inherited | {
        EMULATOR_VARIABLE: str(rules.cold_start_s),
        "SPACES_ZERO_DEVICE_API_URL": url,
        "PYTHONUNBUFFERED": "1",
        "NO_PROXY": no_proxy,
        "no_proxy": no_proxy,
    }


def _wait_and_clean_up(process: subprocess.Popen[bytes]) -> None:
    """Wait for the app to exit, then kill every process that it started.

    Signals are forwarded to the app, which then has a few seconds to exit. The app is not reaped here, so
    that its pid cannot be reused before the last signal is sent.
    """
    app = psutil.Process(process.pid)
    signalled_at: list[float] = []

    def forward_signal(number: int, _frame: object) -> None:
        signalled_at.append(time.monotonic())
        if process.returncode is None:
            with contextlib.suppress(psutil.Error):
                app.send_signal(number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, forward_signal)
    descendants: set[psutil.Process] = set()
    while not (signalled_at and time.monotonic() > signalled_at[0] + _STOP_GRACE_S):
        # Track descendants while the app runs: some may leave its process group, and they cannot be found
        # after their parent has exited.
        with contextlib.suppress(psutil.Error):
            descendants = {each for each in descendants if each.is_running()}
            descendants.update(app.children(recursive=True))
        if _exits_soon(process.pid):
            break
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    for descendant in descendants:
        with contextlib.suppress(psutil.Error):
            descendant.kill()


def _exits_soon(pid: int) -> bool:
    """Return whether this child exits within half a second, without reaping it."""
    for _ in range(10):
        if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT | os.WNOHANG) is not None:
            return True
        time.sleep(0.05)
    return False
