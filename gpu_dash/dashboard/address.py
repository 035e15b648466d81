"""Notes where the app is being served, in its home folder, so that `gpu-dash status` can find it."""

from __future__ import annotations

import contextlib
import json
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from ..config.settings import Settings


class Address(NamedTuple):
    url: str
    at: float
    """When the serving began."""
    is_running: bool
    """Whether the process that served it is still there. If not, another program may have its port."""


def write(settings: Settings, emulated: bool, url: str) -> None:
    with contextlib.suppress(OSError, psutil.Error):
        process = psutil.Process()
        settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        served = {"url": url, "at": time.time(), "pid": process.pid, "began_s": _began_s(process)}
        _path(settings, emulated).write_text(json.dumps(served))


def read(settings: Settings, emulated: bool) -> Address | None:
    """Return where the app was last served, or `None` if it never was."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        served = json.loads(_path(settings, emulated).read_text())
        is_running = False
        with contextlib.suppress(psutil.Error):
            is_running = abs(_began_s(psutil.Process(served["pid"])) - served["began_s"]) < 2
        return Address(str(served["url"]), float(served["at"]), is_running)
    return None


def _began_s(process: psutil.Process) -> float:
    """Return how long after boot a process began. That stays the same when the system clock is set."""
    return process.create_time() - psutil.boot_time()


def _path(settings: Settings, emulated: bool) -> Path:
    return settings.home / ("address-emulated.json" if emulated else "address.json")
