"""The demo on the emulator, under twenty visitors and steady abuse. It needs Chromium.

Some visitors press Stop, workers are killed at random, the archive's folder is taken away and given back, and
the Stats tab is open throughout. It fails if a call has no record, a visitor hangs, or the app keeps growing.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import json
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
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil
from playwright.sync_api import sync_playwright

from tests.support.processes import EMULATE, ROOT, app_url, serving
from tests.support.visitor import Visit

VISITORS = 20
_HUNG_S = 240
_STOP_SHARE = 0.4
"""Of the calls that last long enough to be stopped."""
_STOP_AFTER_S = 1.5
"""From when Gradio has begun the handler. One that is stopped before it reaches its function is no call."""
_MOST_GROWTH = {"rss_mb": 50, "threads": 10, "descriptors": 20}


class Usage(NamedTuple):
    rss_mb: float
    threads: int
    descriptors: int


def visitor(url: str, seed: str, done: threading.Event) -> collections.Counter[str]:
    chance, seen = random.Random(seed), collections.Counter[str]()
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
    return seen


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


def watch(link: str, app: psutil.Process, seconds: float) -> list[Usage]:
    errors, usage, until = list[object](), [], time.monotonic() + seconds
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.on("pageerror", errors.append)
        page.goto(link)
        while time.monotonic() < until:
            page.wait_for_timeout(2000)
            usage.append(Usage(app.memory_info().rss / 2**20, app.num_threads(), app.num_fds()))
        assert page.locator(".dashboard:not(.stale) .tile").count() and not errors, (
            f"the tab has stopped working: {errors}"
        )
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


def soak(seconds: float, seed: int, folder: Path) -> None:
    home, archive, done = folder / "home", folder / "archive", threading.Event()
    places = {"GPU_DASH_HOME": home, "GPU_DASH_ARCHIVE_DIR": archive, "GRADIO_TEMP_DIR": folder / "gradio"}
    command = [*EMULATE, "--quota=100000000", "--cold-start=0.5", str(ROOT / "app.py")]
    with serving(command, echo=False, **{name: str(path) for name, path in places.items()}) as link:
        family = psutil.Process().children(recursive=True)
        app = next(process for process in family if "gpu_dash.emulator.bootstrap" in process.cmdline())
        with ThreadPoolExecutor(VISITORS + 2) as helpers:
            url = app_url(link)
            visitors = [helpers.submit(visitor, url, f"{seed} {n}", done) for n in range(VISITORS)]
            kills, thefts = (
                helpers.submit(killer, app, seed, done),
                helpers.submit(thief, archive, seconds, done),
            )
            try:
                usage = watch(link, app, seconds)
            finally:
                done.set()
        seen = sum((future.result() for future in visitors), collections.Counter[str]())
        thefts.result()
    stored, archived = recorded(home, folder / "none"), recorded(folder / "none", archive)
    print(f"{seen['sent']} calls sent, {seen['stopped']} stopped, {kills.result()} workers killed")
    print(
        f"{stored.total()} in the store and {archived.total()} in the archive: {dict(stored.most_common())}"
    )
    fifth, grown = len(usage) // 5, []
    for name, column in zip(Usage._fields, zip(*usage, strict=True), strict=True):
        medians = [statistics.median(column[part * fifth :][:fifth]) for part in range(5)]
        print(f"{name}, in each fifth of the run: {', '.join(f'{median:.0f}' for median in medians)}")
        grown += [name] * (medians[-1] - medians[1] > _MOST_GROWTH[name])
    assert seen["sent"] == stored.total() == archived.total(), "calls and records differ"
    assert not grown, f"the app kept growing: {grown}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--seed", type=int, default=0)
    arguments, scratch = parser.parse_args(), Path(tempfile.mkdtemp(prefix="gpu-dash-soak-"))
    os.chdir(scratch)
    print(f"If it fails, the app's log and history stay in {scratch}.", file=sys.stderr)
    soak(60 * arguments.minutes, arguments.seed, scratch)
    shutil.rmtree(scratch)
