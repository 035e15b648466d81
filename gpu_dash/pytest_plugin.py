"""Sharing the cards among a project's GPU tests. Turn it on with `-p gpu_dash.pytest_plugin`.

@pytest.mark.vram(6)
def test_generate(): ...
"""

from __future__ import annotations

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

from .cli.common import typed
from .config import parsers
from .config.settings import Settings
from .devices import cuda
from .errors import GPUDashError, SettingsError
from .scheduling import capacity
from .scheduling.claims import Claim
from .scheduling.gpu_picker import POLL_S, GPUPicker

_CONTEXT_MB = 512
"""About what each worker's CUDA context takes."""
_COUNT_FILE = "_GPU_DASH_COUNT_FILE"

_DEVICE = pytest.StashKey[str]()
_CLAIM = pytest.StashKey[tuple[GPUPicker, Claim]]()
_SETTINGS = pytest.StashKey[Settings]()
_LEFT_OUT = pytest.StashKey[int]()


class _Test(NamedTuple):
    memory_mb: float
    any_card: bool
    """It asks which card it got. Any other test uses the default one."""


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gpu-dash")
    about = "leave out the tests whose vram marker is above this"
    group.addoption("--max-vram-gib", type=_gib, metavar="GIB", help=about)
    group.addoption("--gpu-plan", action="store_true", help="print where the tests fit, and run none")


def _gib(text: str) -> float:
    return 0 if text.strip() == "0" else typed(parsers.gigabytes)(text)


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
        config.stash[_SETTINGS] = Settings()  # Now, as tests may change the folder and the variables.
    except SettingsError as error:
        raise pytest.UsageError(str(error)) from None


def _test_of(item: pytest.Item) -> _Test | None:
    if (marker := item.get_closest_marker("vram")) is None:
        return None
    given = [*marker.args, *(value for key, value in marker.kwargs.items() if key == "gib")]
    if len(given) != 1 or len(marker.args) + len(marker.kwargs) != 1:
        raise ValueError("takes one number, as in vram(4)")
    return _Test(1024 * parsers.gigabytes(given[0]), "gpu_device" in getattr(item, "fixturenames", ()))


def _sizes(items: list[pytest.Item]) -> dict[pytest.Item, _Test]:
    """A bad marker is left for the test's own setup to report."""
    sizes = {}
    for item in items:
        try:
            if (test := _test_of(item)) is not None:
                sizes[item] = test
        except ValueError:
            continue
    return sizes


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if (most_gib := config.option.max_vram_gib) is not None:
        large = {item: None for item, test in _sizes(items).items() if test.memory_mb > 1024 * most_gib}
        config.hook.pytest_deselected(items=list(large))
        config.stash[_LEFT_OUT] = len(large)
        items[:] = [item for item in items if item not in large]


def _cards_for(test: _Test, settings: Settings) -> GPUPicker:
    # Workers keep their contexts between tests, which must not bar a test that needs most of a card.
    return GPUPicker(settings, None if test.any_card else [str(settings.device_id or 0)], trusting=True)


def pytest_runtest_setup(item: pytest.Item) -> None:
    try:
        test = _test_of(item)
    except ValueError as error:
        pytest.fail(f"The vram marker {error}.", pytrace=False)
    if test is None:
        return
    settings = item.config.stash[_SETTINGS]
    try:
        cards = _cards_for(test, settings)
    except GPUDashError as error:
        pytest.skip(str(error))
    if problem := cards.too_large(test.memory_mb):
        pytest.skip(problem)
    stuck_at = time.monotonic() + settings.max_wait_s
    while (claimed := cards.try_to_claim("test", test.memory_mb, math.inf)) is None:
        if any(pool.occupancy and pool.occupancy.is_claimed for pool in cards.admission.pools.values()):
            stuck_at = time.monotonic() + settings.max_wait_s  # Another test will end, and make room.
        elif time.monotonic() >= stuck_at:
            waited = f"within {settings.max_wait_s:g} s (GPU_DASH_MAX_WAIT_S)"
            pytest.fail(
                f"No GPU had room for {test.memory_mb:,g} MB {waited}: {cards.rooms()}.", pytrace=False
            )
        time.sleep(POLL_S)
    item.stash[_DEVICE], item.stash[_CLAIM] = claimed[0].device, (cards, claimed[1])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, None, None]:
    try:
        return (yield)
    finally:
        if (held := item.stash.get(_CLAIM, None)) is not None:
            try:
                cuda.free_cache()
            finally:
                held[0].claims.drop(held[1])


@pytest.fixture
def gpu_device(request: pytest.FixtureRequest) -> str:
    """The card on which this test's memory is claimed, such as "cuda:1"."""
    if _DEVICE not in request.node.stash:
        pytest.fail("gpu_device is for a test with a vram marker.", pytrace=False)
    return str(request.node.stash[_DEVICE])


def _workers(tests: list[_Test], items: int, settings: Settings) -> int | None:
    """As many as tests of the middle size fit at once. `None` leaves the count to xdist."""
    if not tests:
        return None
    try:
        cards = _cards_for(max(tests, key=lambda test: test.any_card), settings)
    except GPUDashError:
        return None
    usual_mb = statistics.median_high(test.memory_mb for test in tests) + _CONTEXT_MB
    fitting = sum(capacity.fitting(card, usual_mb) or 0 for card in cards.readings.values())
    return max(1, min(fitting, items))


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int | None:
    """xdist asks before anything is collected, so another pytest collects."""
    if os.environ.get("PYTEST_XDIST_AUTO_NUM_WORKERS"):
        return None
    with tempfile.TemporaryDirectory() as scratch:
        answer, given = Path(scratch, "count.json"), config.invocation_params
        command = [sys.executable, "-m", "pytest", "--gpu-plan", *given.args]
        variables = os.environ | {_COUNT_FILE: str(answer)}
        subprocess.run(command, cwd=given.dir, env=variables, stdin=subprocess.DEVNULL, capture_output=True)
        count = json.loads(answer.read_text()) if answer.exists() else None
    return count and min(count, os.cpu_count() or 1)


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session: pytest.Session) -> bool | None:
    config = session.config
    if not config.option.gpu_plan:
        return None
    settings, sizes = config.stash[_SETTINGS], _sizes(session.items)
    workers = _workers(list(sizes.values()), len(session.items), settings)
    if _COUNT_FILE in os.environ:
        Path(os.environ[_COUNT_FILE]).write_text(json.dumps(workers))
    lines = [
        f"{test.memory_mb / 1024:6.3g} GiB  {item.nodeid}: {_where(test, settings)}"
        for item, test in sizes.items()
    ]
    lines.append(f"With a vram marker: {len(sizes)}. Without: {len(session.items) - len(sizes)}.")
    if left_out := config.stash.get(_LEFT_OUT, 0):
        lines.append(f"Left out by --max-vram-gib: {left_out}.")
    if workers is not None:
        lines.append(
            f"Workers that the cards have room for: {workers}. With -n auto, at most one for each CPU."
        )
    if (terminal := config.pluginmanager.get_plugin("terminalreporter")) is not None:
        terminal.section("GPU plan")
        terminal.write_line("\n".join(lines))
    return True


def _where(test: _Test, settings: Settings) -> str:
    try:
        cards = _cards_for(test, settings)
    except GPUDashError as error:
        return f"skipped. {error}"
    if problem := cards.too_large(test.memory_mb):
        return f"skipped. {problem}"
    counts = {device: capacity.fitting(card, test.memory_mb) for device, card in cards.readings.items()}
    return (
        ", ".join(f"{count} at once on {device}" for device, count in counts.items() if count)
        or "waits for room"
    )
