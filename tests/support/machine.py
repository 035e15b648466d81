"""A machine whose cards a test sets, behind the real NVML binding."""

import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from .processes import environment

COMMAND = [sys.executable, "-m", "gpu_dash"]


class Gpu(NamedTuple):
    uuid: str
    name: str
    total_mb: int
    """With 0, reading its memory is forbidden."""
    used_mb: int = 0
    major: int = 8
    sensors: int = 0
    lost: int = 0
    pid: int = 0
    process_mb: int = 0


SMALL, LARGE = Gpu("GPU-aaaa-1111", "Small", 10_000), Gpu("GPU-bbbb-2222", "Large", 40_000)
SEALED, SLICE = Gpu("GPU-cccc-3333", "Sealed", 0, major=0), Gpu("MIG-dddd-4444", "Slice", 5000)


def torch_that_sees(uuid, total_mb):
    """Stand in for a torch that has started CUDA on one card, and has allocated nothing."""
    card = SimpleNamespace(name="Stand-in", total_memory=total_mb * 2**20, uuid=uuid)
    cuda = SimpleNamespace(
        is_initialized=lambda: True,
        device_count=lambda: 1,
        get_device_properties=lambda index: card,
        memory_stats_as_nested_dict=lambda index: {},
        empty_cache=lambda: None,
    )
    return SimpleNamespace(cuda=cuda, version=SimpleNamespace(cuda="12.8"))


def build_driver(folder):
    source = Path(__file__).with_name("nvml.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    shutil.copy(folder / "libnvidia-ml.so.1", folder / "libcuda.so.1")
    return folder


class Machine:
    """Until `has` is called, its driver is not loaded."""

    def __init__(self, driver_folder, cards_file, monkeypatch):
        self._driver, self._file, self._monkeypatch = driver_folder, cards_file, monkeypatch
        self._managers, self._processes = [], []
        monkeypatch.setenv("STAND_IN_CARDS", str(cards_file))
        monkeypatch.setenv("LD_LIBRARY_PATH", str(driver_folder), prepend=os.pathsep)
        for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
            monkeypatch.delenv(name, raising=False)

    def has(self, *cards):
        draft = self._file.with_suffix(".new")
        draft.write_text("".join(" ".join(map(str, card)) + "\n" for card in cards))
        draft.replace(self._file)

    def manager(self, torch=None, **settings):
        """One in this process, with this in the place of torch."""
        import pynvml

        from gpu_dash import GPUResourceManager, Settings
        from gpu_dash.devices import cuda_meter

        self._monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(self._driver / "libnvidia-ml.so.1")))
        self._monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        self._monkeypatch.setattr(cuda_meter, "_trackers", {})
        self._monkeypatch.setitem(sys.modules, "torch", torch)
        _forget_cards()
        self._managers.append(GPUResourceManager(settings=Settings(**settings)))
        return self._managers[-1]

    def run(self, *arguments, **variables):
        """A command of ours that forks no worker."""
        command = [*COMMAND, *map(str, arguments)]
        return subprocess.run(
            command, capture_output=True, text=True, env=environment(**variables), timeout=90
        )

    def json(self, *arguments, **variables):
        done = self.run(*arguments, "--json", **variables)
        return done.returncode, json.loads(done.stdout)

    def start(self, *arguments, **variables):
        """The process has `said()`, which gives its output so far."""
        log = self._file.with_name(f"command-{len(self._processes)}.log")
        with log.open("w") as file:
            command = [*COMMAND, *map(str, arguments)]
            # A shell starts its background jobs, and so perhaps these tests, with SIGINT ignored.
            hear = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
            process = subprocess.Popen(
                command, stdout=file, stderr=file, env=environment(**variables), preexec_fn=hear
            )
        process.said = log.read_text
        self._processes.append(process)
        return process

    def close(self):
        for process in self._processes:
            process.terminate()
            process.wait(30)
        for manager in self._managers:
            manager.cleanup_all()
            manager._engine.history.close()
        if self._managers:
            self._monkeypatch.undo()
            _forget_cards()


def _forget_cards():
    from gpu_dash.devices import inventory, nvml

    for cached in (nvml._load, nvml._visible, inventory._torch_is_cpu_only):
        cached.cache_clear()
