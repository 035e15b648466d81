"""Upgrading a format-1 store of a million calls: how long it takes, and what it costs the app's calls.

The same traffic runs before, during and after the upgrade. Give another number of calls as the argument.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import sqlite3
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from gpu_dash import GPUResourceManager, Settings, zerogpu_decorator
from gpu_dash.core.clock import DAY_S
from gpu_dash.history.migrations import MIGRATIONS
from gpu_dash.history.selection import Selection
from gpu_dash.insights import summaries

from . import traffic
from .speed import nothing, say

_SPAN_S = 89 * DAY_S
_DISTINCT_CALLS = 10_000
_BASELINE_S = 10
_PAUSE_S = 0.002
_CALLS_PER_FORK = 25


@dataclasses.dataclass
class Timings:
    calls: list[float] = dataclasses.field(default_factory=list)
    forks: list[float] = dataclasses.field(default_factory=list)
    unstored: list[float] = dataclasses.field(default_factory=list)
    """The age of the oldest call that had not reached the store, at each look."""


def write_format_1(path: Path, count: int) -> None:
    """Write `count` calls by repeating a smaller set. The roll-ups stay empty: the upgrade deletes them."""
    copies, now = max(1, count // _DISTINCT_CALLS), time.time()
    period_s = _SPAN_S / copies
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(
            "PRAGMA auto_vacuum = FULL; PRAGMA synchronous = OFF; PRAGMA user_version = 1;"
            + ";".join(MIGRATIONS[0].statements)
        )
        columns = [row[1] for row in connection.execute("PRAGMA table_info(calls)")]
        made = traffic.calls(count // copies, now - _SPAN_S, now - _SPAN_S + period_s)
        connection.executemany(
            f"INSERT INTO calls VALUES ({', '.join('?' * len(columns))})",
            ([getattr(call, name, 0) for name in columns] for call in made),
        )
        shifted = {"id": "printf('%04x', :copy) || substr(id, 5)", "started_at": "started_at + :shift"}
        values = ", ".join(shifted.get(name, name) for name in columns)
        for copy in range(1, copies):
            connection.execute(
                f"INSERT INTO calls SELECT {values} FROM calls WHERE rowid <= :rows",
                {"copy": copy, "shift": copy * period_s, "rows": count // copies},
            )
        connection.commit()
        connection.execute("PRAGMA journal_mode = WAL")


def drive(manager: GPUResourceManager, timings: Timings, is_done: Callable[[], bool]) -> None:
    """Make no-op calls and bare forks until `is_done()`."""
    work, history = zerogpu_decorator(nothing, manager=manager), manager._engine.history
    while not is_done():
        for _ in range(_CALLS_PER_FORK):
            time.sleep(_PAUSE_S)
            began = time.perf_counter()
            work()
            timings.calls.append(time.perf_counter() - began)
        began = time.perf_counter()
        if (pid := os.fork()) == 0:
            os._exit(0)
        timings.forks.append(time.perf_counter() - began)
        os.waitpid(pid, 0)
        waiting = history._unwritten.copy()
        timings.unstored.append(time.time() - waiting[0][0].started_at if waiting else 0)


def drive_baseline(manager: GPUResourceManager, timings: Timings) -> None:
    until = time.monotonic() + _BASELINE_S
    drive(manager, timings, lambda: time.monotonic() > until)


def compare(name: str, during: list[float], without: list[float]) -> None:
    def figures(times: list[float]) -> dict[str, float]:
        p99 = statistics.quantiles(times, n=100, method="inclusive")[-1]
        return {"median": statistics.median(times), "p99": p99, "worst": max(times)}

    ours, base = figures(during), figures(without)
    parts = (
        f"{k} {ours[k] / base[k]:.2f} x ({1e3 * ours[k]:.2f} against {1e3 * base[k]:.2f} ms)" for k in ours
    )
    say(f"{name} during the upgrade: {', '.join(parts)}")


def main(count: int) -> None:
    without, during = Timings(), Timings()
    with tempfile.TemporaryDirectory() as empty_home, tempfile.TemporaryDirectory() as home:
        write_format_1(Path(home, "history.sqlite3"), count)
        old_mb = Path(home, "history.sqlite3").stat().st_size / 2**20
        os.sync()  # Or the upgrade's first commit would wait for the file that we have just written.
        before, manager = (
            GPUResourceManager(False, settings=Settings(home=folder, normal_memory_mb=None))
            for folder in (empty_home, home)
        )
        drive_baseline(before, without)
        before._engine.history.close()

        local, began = manager._engine.history.local, time.monotonic()
        drive(manager, during, lambda: local.on_disk)
        opened_s = time.monotonic() - began
        has_finished = "SELECT 1 FROM size_before_upgrade WHERE added_bytes IS NOT NULL"
        drive(manager, during, lambda: bool(local.store().query(has_finished)))
        rebuilt_s = time.monotonic() - began
        say(f"{count:,} calls: tables upgraded in {opened_s:.1f} s, roll-ups rebuilt in {rebuilt_s:.0f} s")

        store = manager._engine.history.store()
        say(f"The store grew from {old_mb:.0f} to {store.size_bytes() / 2**20:.0f} MB")
        counted = summaries.summarise(store, Selection(0, math.inf)).whole.call_count()
        assert counted == store.query("SELECT count(*) FROM calls")[0][0] == count + len(during.calls)
        drive_baseline(manager, without)
        manager._engine.history.close()
    compare("A no-op call", during.calls, without.calls)
    compare("A fork", during.forks, without.forks)
    say(
        f"All {len(during.calls):,} new calls were stored and counted once. The longest wait to be "
        f"stored was {max(during.unstored):.2f} s, against {max(without.unstored):.2f} s."
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
