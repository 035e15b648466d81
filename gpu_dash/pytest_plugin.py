"""A pytest plugin that shares the GPUs among a project's tests. Enable it with `-p gpu_dash.pytest_plugin`.

A test with a `vram` marker waits until a GPU has that many GiB free, and claims that memory while it runs, so
that other tests do not count on it too:

    @pytest.mark.vram(6)
    def test_generate(): ...
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator
from pathlib import Path
from typing import NamedTuple

import pytest

from .cli.common import argument_type
from .config import parsers
from .config.settings import Settings
from .devices import cuda
from .errors import GPUDashError, SettingsError
from .scheduling import capacity
from .scheduling.claims import Claim
from .scheduling.gpu_picker import POLL_S, GPUPicker

_CONTEXT_MB = 512
"""About how much VRAM the CUDA context of each xdist worker takes."""
_COUNT_FILE_VARIABLE = "_GPU_DASH_COUNT_FILE"
"""The environment variable that holds a file's path. `--gpu-plan` writes the xdist worker count there."""

_DEVICE = pytest.StashKey[str]()
_CLAIM = pytest.StashKey[tuple[GPUPicker, Claim]]()
_SETTINGS = pytest.StashKey[Settings]()
_DESELECTED_COUNT = pytest.StashKey[int]()


class _TestNeeds(NamedTuple):
    """The GPU needs of a test that has a `vram` marker."""

    memory_mb: float
    any_gpu: bool
    """True if the test uses the `gpu_device` fixture. Other tests run on the default GPU."""


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gpu-dash")
    help_text = "leave out the tests whose vram marker is above this"
    group.addoption("--max-vram-gib", type=_parse_gib, metavar="GIB", help=help_text)
    group.addoption("--gpu-plan", action="store_true", help="print where the tests fit, and run none")


def _parse_gib(text: str) -> float:
    return 0 if text.strip() == "0" else argument_type(parsers.gigabytes)(text)


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    if config.option.gpu_plan and hasattr(config.option, "numprocesses"):
        config.option.numprocesses = 0
    return (yield)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "vram(gib): the GPU memory that the test needs, which is claimed for it"
    )
    try:
        # Read the settings now, before a test changes the working directory or the environment variables.
        config.stash[_SETTINGS] = Settings()
    except SettingsError as error:
        raise pytest.UsageError(str(error)) from None


def _read_marker(item: pytest.Item) -> _TestNeeds | None:
    """Return what the test needs, or `None` if it has no `vram` marker. A bad marker raises ValueError."""
    if (marker := item.get_closest_marker("vram")) is None:
        return None
    given = [*marker.args, *(value for key, value in marker.kwargs.items() if key == "gib")]
    if len(given) != 1 or len(marker.args) + len(marker.kwargs) != 1:
        raise ValueError("takes one number, as in vram(4)")
    return _TestNeeds(1024 * parsers.gigabytes(given[0]), "gpu_device" in getattr(item, "fixturenames", ()))


def _needs_by_test(items: list[pytest.Item]) -> dict[pytest.Item, _TestNeeds]:
    """Return the needs of the tests that have a valid marker.

    A bad marker is reported in its test's setup.
    """
    needs = {}
    for item in items:
        with contextlib.suppress(ValueError):
            if (test := _read_marker(item)) is not None:
                needs[item] = test
    return needs


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if (max_gib := config.option.max_vram_gib) is not None:
        large = [item for item, test in _needs_by_test(items).items() if test.memory_mb > 1024 * max_gib]
        config.hook.pytest_deselected(items=large)
        config.stash[_DESELECTED_COUNT] = len(large)
        left_out = set(large)
        items[:] = [item for item in items if item not in left_out]


def _picker_for(test: _TestNeeds, settings: Settings) -> GPUPicker:
    # Idle xdist workers keep their CUDA contexts. With `claims_only`, they do not make the GPU count as
    # shared, so they do not block a test that needs most of the GPU.
    return GPUPicker(settings, None if test.any_gpu else [str(settings.device_id or 0)], claims_only=True)


def pytest_runtest_setup(item: pytest.Item) -> None:
    try:
        test = _read_marker(item)
    except ValueError as error:
        pytest.fail(f"The vram marker {error}.", pytrace=False)
    if test is None:
        return
    settings = item.config.stash[_SETTINGS]
    try:
        picker = _picker_for(test, settings)
    except GPUDashError as error:
        pytest.skip(str(error))
    if problem := picker.too_large(test.memory_mb):
        pytest.skip(problem)
    deadline = time.monotonic() + settings.max_wait_s
    while (claimed := picker.try_to_claim("test", test.memory_mb, math.inf)) is None:
        if any(pool.occupancy and pool.occupancy.is_claimed for pool in picker.admission.pools.values()):
            # Keep waiting: another test holds a claim, and will free its memory when it ends.
            deadline = time.monotonic() + settings.max_wait_s
        elif time.monotonic() >= deadline:
            waited = f"within {settings.max_wait_s:g} s (GPU_DASH_MAX_WAIT_S)"
            pytest.fail(
                f"No GPU had room for {test.memory_mb:,g} MB {waited}: {picker.describe_free_memory()}.",
                pytrace=False,
            )
        time.sleep(POLL_S)
    gpu, claim = claimed
    item.stash[_DEVICE], item.stash[_CLAIM] = gpu.device, (picker, claim)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, None, None]:
    try:
        return (yield)
    finally:
        if _CLAIM in item.stash:
            picker, claim = item.stash[_CLAIM]
            try:
                cuda.free_cache()
            finally:
                picker.claims.drop(claim)


@pytest.fixture
def gpu_device(request: pytest.FixtureRequest) -> str:
    """Return the GPU on which this test's memory is claimed, such as "cuda:1"."""
    if _DEVICE not in request.node.stash:
        pytest.fail("gpu_device is for a test with a vram marker.", pytrace=False)
    return str(request.node.stash[_DEVICE])


def _worker_count(tests: list[_TestNeeds], items: int, settings: Settings) -> int | None:
    """Return how many tests the GPUs can hold, by the median `vram` marker. `None` lets xdist decide."""
    if not tests:
        return None
    try:
        picker = _picker_for(max(tests, key=lambda test: test.any_gpu), settings)
    except GPUDashError:
        return None
    median_mb = statistics.median_high(test.memory_mb for test in tests) + _CONTEXT_MB
    fitting = sum(capacity.count_fitting(gpu, median_mb) or 0 for gpu in picker.readings.values())
    return max(1, min(fitting, items))


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int | None:
    """Choose the number of workers for `-n auto`.

    The number depends on the tests' `vram` markers, but xdist calls this hook before the tests are collected.
    So a subprocess runs `pytest --gpu-plan` to collect them.
    """
    if os.environ.get("PYTEST_XDIST_AUTO_NUM_WORKERS"):
        return None
    with tempfile.TemporaryDirectory() as scratch:
        answer, given = Path(scratch, "count.json"), config.invocation_params
        command = [sys.executable, "-m", "pytest", "--gpu-plan", *given.args]
        variables = os.environ | {_COUNT_FILE_VARIABLE: str(answer)}
        subprocess.run(command, cwd=given.dir, env=variables, stdin=subprocess.DEVNULL, capture_output=True)
        count = json.loads(answer.read_text()) if answer.exists() else None
    return count and min(count, os.cpu_count() or 1)


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session: pytest.Session) -> bool | None:
    config = session.config
    if not config.option.gpu_plan:
        return None
    settings, needs = config.stash[_SETTINGS], _needs_by_test(session.items)
    workers = _worker_count(list(needs.values()), len(session.items), settings)
    if _COUNT_FILE_VARIABLE in os.environ:
        Path(os.environ[_COUNT_FILE_VARIABLE]).write_text(json.dumps(workers))
    lines = [
        f"{test.memory_mb / 1024:6.3g} GiB  {item.nodeid}: {_describe_placement(test, settings)}"
        for item, test in needs.items()
    ]
    lines.append(f"With a vram marker: {len(needs)}. Without: {len(session.items) - len(needs)}.")
    if left_out := config.stash.get(_DESELECTED_COUNT, 0):
        lines.append(f"Left out by --max-vram-gib: {left_out}.")
    if workers is not None:
        lines.append(
            f"Workers that the GPUs have room for: {workers}. With -n auto, at most one for each CPU."
        )
    if (terminal := config.pluginmanager.get_plugin("terminalreporter")) is not None:
        terminal.section("GPU plan")
        terminal.write_line("\n".join(lines))
    return True


def _describe_placement(test: _TestNeeds, settings: Settings) -> str:
    """Return text that says on which GPUs the test fits, or why it would be skipped."""
    try:
        picker = _picker_for(test, settings)
    except GPUDashError as error:
        return f"skipped. {error}"
    if problem := picker.too_large(test.memory_mb):
        return f"skipped. {problem}"
    counts = {device: capacity.count_fitting(gpu, test.memory_mb) for device, gpu in picker.readings.items()}
    return (
        ", ".join(f"{count} at once on {device}" for device, count in counts.items() if count)
        or "waits for room"
    )
