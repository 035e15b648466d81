"""The plugin for a Space's own GPU tests, in a pytest of its own."""

import itertools
import os
import sys
from pathlib import Path

import pytest
from support.machine import LARGE, SMALL
from support.processes import run

from gpu_dash import Settings
from gpu_dash.scheduling.gpu_picker import GPUPicker

SUITE = """
import pytest, time
from gpu_dash import Settings
from gpu_dash.scheduling.claims import Claims

def work(name):
    began = time.time()
    time.sleep(0.4)
    with open("ran", "a") as file:
        print(name, began, time.time(), file=file)

@pytest.mark.vram(6)
@pytest.mark.parametrize("n", range(2))
def test_default_card(n):
    with (claims := Claims(Settings())).locked():
        assert ("GPU-aaaa-1111", 6144) in [(claim.uuid, claim.memory_mb) for claim in claims.read()]
    work("default")

@pytest.mark.vram(gib=36)
def test_any_card(gpu_device):
    work(gpu_device)

@pytest.mark.vram(80)
def test_too_large(gpu_device):
    work("too large")

def test_plain():
    pass
"""


@pytest.fixture(autouse=True)
def suite(own_settings):
    Path("test_space.py").write_text(SUITE)


def pytest_with(*options, **variables):
    command = [sys.executable, "-m", "pytest", "-p", "gpu_dash.pytest_plugin", "-p", "xdist.plugin", "-rs"]
    return run([*command, "--strict-markers", *options], PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", **variables)


def test_tests_claim_their_memory_and_take_turns_on_a_card(machine):
    machine.has(SMALL, LARGE)
    status, output = pytest_with("-n", "3")
    runs = sorted(line.split() for line in Path("ran").read_text().splitlines())

    assert status == 0 and "4 passed, 1 skipped" in output and "largest GPU has 40,000 MB" in output
    assert [name for name, *_ in runs] == ["cuda:1", "default", "default"]
    assert all(float(first[2]) <= float(second[1]) for first, second in itertools.pairwise(runs[1:]))


def test_the_plan_runs_nothing_and_large_tests_can_be_left_out(machine):
    machine.has(SMALL, LARGE)
    Path("test_broken.py").write_text("import nothing_like_it")
    status, output = pytest_with(
        "--gpu-plan", "--max-vram-gib=40", "-n=auto", "--continue-on-collection-errors"
    )

    assert status == 1 and not Path("ran").exists()
    assert "6 GiB  test_space.py::test_default_card[0]: 1 at once on cuda:0\n" in output
    assert "36 GiB  test_space.py::test_any_card: 1 at once on cuda:1\n" in output
    assert "Left out by --max-vram-gib: 1." in output and "have room for: 4." in output


@pytest.mark.parametrize(
    ("card", "workers"), [(SMALL, 1), (SMALL._replace(total_mb=20_000), min(2, os.cpu_count()))]
)
def test_n_auto_follows_the_cards_and_the_sizes(machine, card, workers):
    machine.has(card)
    Path("test_space.py").write_text(SUITE.replace("range(2)", "range(5)"))
    status, output = pytest_with("-n", "auto", "--max-vram-gib=6", "-k", "not 2 and not 3")
    assert status == 0 and f"created: {workers}/{workers} worker" in output


def test_with_no_gpu_marked_tests_are_skipped_and_with_no_room_they_fail(machine):
    status, output = pytest_with()
    assert status == 0 and "1 passed, 4 skipped" in output and "There is no GPU here" in output

    machine.has(SMALL._replace(used_mb=9000))
    Path("test_bad.py").write_text("import pytest\n@pytest.mark.vram('lots')\ndef test_bad(): pass")
    status, output = pytest_with(GPU_DASH_MAX_WAIT_S="0")
    assert (
        status == 1 and "No GPU had room for 6,144 MB" in output and "vram marker must be a number" in output
    )


def test_what_a_shared_fixture_holds_is_part_of_the_next_tests_claim(machine):
    machine.has(SMALL._replace(used_mb=5000, pid=os.getpid(), process_mb=5000))
    machine.manager()
    assert GPUPicker(Settings(), claims_only=True).try_to_claim("test", 6144, 60)
