"""The demo on the emulator, under twenty visitors and steady abuse. It needs Chromium.

Some visitors press Stop, workers are killed at random, the archive's folder is taken away and given back, and
the Stats tab is open throughout. It fails if a call has no record, a visitor hangs, or the app keeps growing.
With --plain, the same visitors use the demo under `spaces.GPU`, which shows what grows without gpu_dash.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import json
import math
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil
from playwright.sync_api import sync_playwright

from tests.support.processes import EMULATE, MAINTAINERS_LINK, ROOT, app_url, serving
from tests.support.visitor import Visit

from . import process_tree

VISITORS = 20
_HUNG_S = 240
_STOP_SHARE = 0.4
"""Of the calls that last long enough to be stopped."""
_STOP_AFTER_S = 1.5
"""From when Gradio has begun the handler. One that is stopped before it reaches its function is no call."""
_MOST_GROWTH = {"rss_mb": 50, "tree_mb": 500, "processes": 3, "threads": 10, "descriptors": 20}
"""From the second fifth of the run to the last. The tree's memory varies with the workers that are alive."""
_LEAST_FREE_MB = 1024


class Usage(NamedTuple):
    """`tree_mb` and `processes` cover the emulator, the app and its workers. The rest is the app's alone."""

    calls: int
    rss_mb: float
    tree_mb: float
    processes: int
    threads: int
    descriptors: int


def visitor(url: str, seed: str, done: threading.Event, seen: collections.Counter[str]) -> None:
    chance = random.Random(seed)
    session = uuid.uuid4().hex  # One page load. Gradio keeps a copy of the app's layout for each.
    while not done.wait(chance.uniform(0, 1)):
        name, data, calls = chance.choices(
            [
                ("render", (64 * chance.randint(2, 10), 10 * chance.randint(1, 20)), 1),
                ("chat", (f"Name {chance.randint(1, 2)} colours, and say no more.", None), 1),
                ("too_slow", (), 1),
                ("too_large", (), 1),
                ("burst", (), 9),
            ],
            (70, 15, 7, 7, 1),
        )[0]
        visit, give_up_at = Visit(url, name, *data, session=session), time.monotonic() + _HUNG_S
        will_stop = name in ("chat", "too_slow") and chance.random() < _STOP_SHARE
        for message in visit.messages():  # Gradio's heartbeat keeps them coming.
            assert time.monotonic() < give_up_at, f"a visitor hung in {name}"
            if message["msg"] == "process_starts" and will_stop:
                time.sleep(_STOP_AFTER_S)
                visit.stop()
                seen["stopped"] += 1
                break
            if message["msg"] == "process_completed":
                visit.leave()
                break
        else:
            raise AssertionError(f"the answer to {name} was cut off")
        seen["sent"] += calls


def killer(app: psutil.Process, seed: int, done: threading.Event) -> int:
    chance, killed = random.Random(seed), 0
    while not done.wait(chance.uniform(1, 10)):
        with contextlib.suppress(psutil.Error, IndexError):
            chance.choice([child for child in app.children() if child.cmdline() == app.cmdline()]).kill()
            killed += 1
    return killed


def thief(archive: Path, seconds: float, done: threading.Event) -> None:
    """It is away for a third of the time, in three stretches."""
    while not done.wait(seconds / 5):
        archive.rename(archive.with_name("away"))
        done.wait(seconds / 9)
        archive.with_name("away").rename(archive)


def watch(link: str, measure: Callable[[], Usage], seconds: float) -> list[Usage]:
    errors, usage, until = list[object](), [], time.monotonic() + seconds
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.on("pageerror", errors.append)
        page.goto(link)
        while time.monotonic() < until:
            page.wait_for_timeout(2000)
            usage.append(measure())
        if link != app_url(link):
            is_fresh = page.locator(".dashboard:not(.stale) .tile").count()
            assert is_fresh and not errors, f"the tab has stopped working: {errors}"
    return usage


def recorded(home: Path, archive: Path) -> collections.Counter[str]:
    command = [
        *EMULATE[:-1],
        "export",
        "--emulated",
        "--format=jsonl",
        f"--home={home}",
        f"--archive={archive}",
    ]
    lines = subprocess.run(command, capture_output=True, check=False).stdout.splitlines()
    return collections.Counter(json.loads(line)["outcome"] for line in lines)


def report(usage: list[Usage]) -> list[str]:
    """Print each measure over the run, and return the names of those that grew too much."""
    fifth, grown = len(usage) // 5, []
    for name, column in zip(Usage._fields, zip(*usage, strict=True), strict=True):
        medians = [statistics.median(column[part * fifth :][:fifth]) for part in range(5)]
        shown = ", ".join(f"{median:.0f}" for median in medians)
        print(f"{name}, the median of each fifth of the run: {shown}; the highest: {max(column):.0f}")
        grown += [name] * (medians[-1] - medians[1] > _MOST_GROWTH.get(name, math.inf))
    late = usage[len(usage) // 2 :]
    slope, _ = statistics.linear_regression([each.calls for each in late], [each.rss_mb for each in late])
    print(f"In the second half, the app's RSS grew by {1000 * slope:.1f} MB for each 1,000 calls.")
    return grown


def soak(seconds: float, seed: int, folder: Path, is_plain: bool, most_mb: float) -> None:
    home, archive = folder / "home", folder / "archive"
    places = {"GPU_DASH_HOME": home, "GPU_DASH_ARCHIVE_DIR": archive, "GRADIO_TEMP_DIR": folder / "gradio"}
    variables = {name: str(path) for name, path in places.items()} | {"PYTHONUNBUFFERED": "1"}
    script, ready = ("benchmarks/plain_demo.py", "local URL: +") if is_plain else ("app.py", MAINTAINERS_LINK)
    command = [*EMULATE, "--quota=100000000", "--cold-start=0.5", str(ROOT / script)]
    archive.mkdir()
    seen_by = [collections.Counter[str]() for _ in range(VISITORS)]
    with serving(command, echo=False, ready=ready, **variables) as link:
        (emulator,) = psutil.Process().children()
        app = next(
            p for p in emulator.children(recursive=True) if "gpu_dash.emulator.bootstrap" in p.cmdline()
        )

        def measure() -> Usage:
            sent, rss_mb = sum(each["sent"] for each in seen_by), app.memory_info().rss / process_tree.MB
            tree = process_tree.memory_mb(emulator), len(process_tree.members(emulator))
            return Usage(sent, rss_mb, *tree, app.num_threads(), app.num_fds())

        link, done = f"{link}/" if is_plain else link, threading.Event()
        with (
            process_tree.guarded(emulator, most_mb, _LEAST_FREE_MB),
            ThreadPoolExecutor(VISITORS + 2) as helpers,
        ):
            tasks = [
                helpers.submit(killer, app, seed, done),
                helpers.submit(thief, archive, seconds, done),
                *(
                    helpers.submit(visitor, app_url(link), f"{seed} {n}", done, seen_by[n])
                    for n in range(VISITORS)
                ),
            ]
            try:
                usage = watch(link, measure, seconds)
            finally:
                done.set()
    seen = sum(seen_by, collections.Counter[str]())
    print(f"{seen['sent']} calls sent, {seen['stopped']} stopped, {tasks[0].result()} workers killed")
    grown, errors = report(usage), [error for task in tasks if (error := task.exception())]
    print(f"Visitors who hung or were cut off: {len(errors)} {errors or ''}")
    if not is_plain:
        stored, archived = recorded(home, folder / "none"), recorded(folder / "none", archive)
        print(f"{stored.total()} in the store and {archived.total()} in the archive: {dict(stored)}")
        assert not errors, "a visitor got no answer"
        assert seen["sent"] == stored.total() == archived.total(), "calls and records differ"
        assert not grown, f"the app kept growing: {grown}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plain", action="store_true", help="run the demo without gpu_dash")
    parser.add_argument("--most-mb", type=float, default=6144, help="stop if the app's processes use more")
    given, scratch = parser.parse_args(), Path(tempfile.mkdtemp(prefix="gpu-dash-soak-"))
    os.chdir(scratch)
    print(f"If it fails, the app's log and history stay in {scratch}.", file=sys.stderr)
    try:
        soak(60 * given.minutes, given.seed, scratch, given.plain, given.most_mb)
    except process_tree.OutOfRoom as reason:
        sys.exit(str(reason))
    shutil.rmtree(scratch)
