import ctypes
import gc
import os
import platform
import shutil
import threading
from functools import partial

import pytest
import support.startup.sitecustomize  # noqa: F401
from support.cuda import stand_in
from support.machine import Machine, build_driver

os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # Otherwise torch's idle threads spin, on cores that others need.

from support.apps import RUNNERS, launching, use_own_settings
from support.clock import CLOCK

from gpu_dash import GPUResourceManager, zerogpu_decorator
from gpu_dash import manager as manager_module
from gpu_dash.core import clock as core_clock
from gpu_dash.core import environment
from gpu_dash.dashboard import cache
from gpu_dash.runtime import shutdown

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def pytest_addoption(parser):
    about = "the --device of the emulator that test_on_emulator.py starts"
    parser.addoption("--emulate-on", choices=["cpu", "cuda"], default="cpu", help=about)


def pytest_configure():
    core_clock.now = CLOCK.now
    # By default glibc keeps up to 64 MB of one test's freed pages, and the next test's call measures low.
    if platform.libc_ver()[0] == "glibc":
        for option in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            assert ctypes.CDLL(None).mallopt(option, 4 * 2**20)


def pytest_ignore_collect(collection_path, config):
    """`pytest -m gpu` imports nothing else, so that it runs where Gradio is not installed."""
    if config.option.markexpr == "gpu" and collection_path.is_file():
        return collection_path.parent.name != "gpu" or None
    return None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    def runs_here(item):
        marks = {mark.name for mark in item.iter_markers()}
        if "online" in marks and "online" not in config.option.markexpr:
            return False
        if not environment.is_emulated():
            return "zerogpu" not in marks
        if "fake_gpu" in marks and not environment.has_fake_gpu():
            return False
        return bool(marks & {"zerogpu", "everywhere"})

    config.hook.pytest_deselected(items=[item for item in items if not runs_here(item)])
    items[:] = filter(runs_here, items)
    start_the_longest_first(items, getattr(config, "workerinput", {}).get("workercount", 1))


def start_the_longest_first(items, workers):
    """Begin each worker's share with one shard of the emulator's tests, or with the browser tests.

    With `--dist worksteal`, the workers begin with consecutive shares of equal size, rounded down.
    """
    groups = [[item] for item in items if item.path.name == "test_on_emulator.py"]
    groups.append([item for item in items if item.get_closest_marker("browser")])
    start, total, longest = 0, len(items), {item for group in groups for item in group}
    items[:] = [item for item in items if item not in longest]
    for number, group in enumerate(groups):
        items[start:start] = group
        start += (total - start) // max(1, workers - number)


def pytest_runtest_setup(item):
    if item.get_closest_marker("kernels") and stand_in.is_active():
        pytest.skip("the stand-in CUDA runtime runs no kernels")
    # A collection during this test must see only this test's objects. Freeing earlier tests' garbage would
    # change the memory that it measures, and walking their objects would pause it for seconds.
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    may_skip = item.get_closest_marker("gpu") or (item.get_closest_marker("kernels") and stand_in.is_active())
    if report.skipped and os.environ.get("CI") and not may_skip:
        report.outcome, report.longrepr = "failed", f"Only GPU tests may skip under CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def platforms_duration_factor():
    """The tests expect the factor of ZeroGPU's newest card. On a local card, the client would use 1."""
    if environment.is_emulated() and not environment.has_fake_gpu():
        from spaces.zero.config import get_config

        get_config()["duration_factor"] = 1.5


@pytest.fixture(autouse=True)
def own_settings(tmp_path, monkeypatch):
    use_own_settings(monkeypatch, tmp_path)


@pytest.fixture(scope="session", autouse=True)
def no_certificates(pytestconfig, tmp_path_factory):
    """Offline tests use plain HTTP. Each new HTTP client would still spend 50 ms on loading certificates."""
    with pytest.MonkeyPatch.context() as patch:
        if "online" not in pytestconfig.option.markexpr:
            patch.delenv("SSL_CERT_FILE", raising=False)
            patch.setenv("SSL_CERT_DIR", str(tmp_path_factory.mktemp("certificates")))
        yield


@pytest.fixture(autouse=True)
def history_ends_with_its_test():
    """Gradio keeps old apps' managers alive. Later tests would count their threads and files."""
    earlier = set(shutdown._engines)
    yield
    for engine in set(shutdown._engines) - earlier:
        engine.history.close()


@pytest.fixture(autouse=True)
def dashboard_waits_for_its_pages(monkeypatch):
    """The dashboard shows a notice in place of a page that is slow, which any page is on a busy machine."""
    monkeypatch.setattr(cache, "WAIT_S", 60)


@pytest.fixture
def clock(monkeypatch):
    """The clock behind deadlines. A test can stop it and move it forward, in place of waiting."""
    monkeypatch.setattr(core_clock, "wait", CLOCK.wait)
    yield CLOCK
    CLOCK.resume()


@pytest.fixture
def manager():
    """The shared manager. Its GPU is the emulator's, or none, whatever this machine has."""
    manager_module._shared = made = GPUResourceManager(enable_gpu=environment.is_emulated())
    yield made
    made.cleanup_all()


@pytest.fixture(params=RUNNERS)
def runner(request):
    return request.param


@pytest.fixture
def decorate(runner, manager):
    """`zerogpu_decorator`, once for each runner that this process has."""
    return partial(zerogpu_decorator, isolate=runner == "process")


@pytest.fixture
def launch():
    """Serve a Blocks on loopback until the test ends, and give its URL."""
    with launching() as launch:
        yield launch


@pytest.fixture(scope="session")
def chromium():
    names = [os.environ.get("CHROMIUM", ""), "chromium", "chromium-browser", "google-chrome"]
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        pytest.skip("no Chromium on PATH: install it, or set CHROMIUM to its path")
    return path


@pytest.fixture(scope="session")
def driver_folder(tmp_path_factory):
    if shutil.which("cc") is None:
        pytest.skip("no C compiler for the stand-in NVML library")
    return build_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def machine(driver_folder, tmp_path, monkeypatch):
    """Cards behind the real NVML binding, for this process and those that it starts."""
    made = Machine(driver_folder, tmp_path / "cards.txt", monkeypatch)
    yield made
    made.close()


@pytest.fixture
def logged_here(caplog):
    """Gives what the test's own thread has logged. Threads that earlier tests began may log at any time."""
    return lambda: [each.getMessage() for each in caplog.records if each.thread == threading.get_ident()]
