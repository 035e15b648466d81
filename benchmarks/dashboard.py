"""What the dashboard and its history cost, on made-up calls. Under the emulator: whom it turns away."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import itertools
import json
import math
import os
import random
import shutil
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from gpu_dash import GPUResourceManager, stats_tab, zerogpu_decorator
from gpu_dash.core import environment
from gpu_dash.core.clock import DAY_S
from gpu_dash.dashboard.api import Dashboard
from gpu_dash.dashboard.auth import Authorizer
from gpu_dash.dashboard.query import RANGES, Query
from gpu_dash.dashboard.sources import RunningApp
from gpu_dash.history import Store, search
from gpu_dash.history.archive import segments
from gpu_dash.history.archive.folder import Archive
from gpu_dash.history.kinds import group_key
from gpu_dash.history.rows import Batch
from gpu_dash.history.selection import FAULTS, Selection
from gpu_dash.insights import summaries

from . import traffic
from .speed import microseconds, say
from .stress import scratch_manager

_SIZES = {"small": 10_000, "large": 1_000_000}
_SPAN_S = 89 * DAY_S
_WATCHED_S = 40
_ZONES = ["UTC", "America/New_York", "Asia/Kolkata"]


def fill(folder: Path) -> None:
    """Make a store of each size in `folder`, unless an earlier run has left it there."""
    for size, count in _SIZES.items():
        with contextlib.closing(Store(folder / size / "history.sqlite3")) as store:
            if store.first_at() is None:
                traffic.fill(store, count, time.time() - _SPAN_S, time.time(), error_text=True)
            store.rollups.finish_rebuild()


@contextlib.contextmanager
def manager_with(history: Path) -> Iterator[GPUResourceManager]:
    with scratch_manager(token="t", max_history_mb=2048) as manager:  # The large store must not be pruned.
        shutil.copy(history, manager.settings.home)
        yield manager


def draw(dashboard: Dashboard, query: Query, zone: str, loop: asyncio.AbstractEventLoop) -> None:
    """Answer a request for a page, with nothing cached but the advice."""
    dashboard._screen.forget()
    body = {"token": "t", "query": query._as_link(), "zone": zone}
    answer = json.dumps(loop.run_until_complete(dashboard.act("view", body, None))[1])
    assert '"page"' in answer and "could not be drawn" not in answer and "right now" not in answer, query


def lists_of_calls(store: Store) -> Iterator[Query]:
    """Yield each filter with each sort and each kind of range, and then a page deep in each sort."""
    now = time.time()
    late = search.CallFilter(Selection(now - 40 * DAY_S, now - 30 * DAY_S, outcome="error"))
    (failed,) = search.find_calls(store, late, limit=1).calls
    visitor = next(call.visitor for call in store.calls_after(now - 20 * DAY_S, "", 50) if call.visitor)
    filters = [
        {},
        {"function": "caption"},
        {"outcome": FAULTS},
        {"function": "caption", "outcome": "worker_died", "source": "api"},
        {"source": "api"},
        {"source": "mcp"},
        {"visitor": visitor},
        {"group": group_key(failed)},
        {"search": "ValueError"},
        {"search": (failed.error or "")[-14:]},
        {"search": "1234"},
        {"search": "nothing has this text"},
    ]
    ranges = [{"range": "all"}, {"range": "24h"}, {"since": now - 33.3 * DAY_S, "until": now - 19.1 * DAY_S}]
    for own, sort, when in itertools.product(filters, search.SORTS, ranges):
        yield Query("calls", sort=sort, **own, **when)
    for sort in search.SORTS:
        after = search.find_calls(store, search.CallFilter(Selection(0, now)), sort, limit=2500).next
        yield Query("calls", "all", sort=sort, after=after)


def single_calls(store: Store) -> Iterator[Query]:
    for call in (store.calls_after(time.time() - days * DAY_S, "", 1)[0] for days in (80, 40, 1)):
        yield Query(call=call.id)
        yield Query("calls", search=call.id[:8])


def zoomed_ranges(page: str, now: float, _: Store) -> Iterator[Query]:
    """Yield the named ranges, and ranges from a minute to 80 days that begin anywhere, some with a filter."""
    chance = random.Random(0)
    yield from (Query(page, name) for name in RANGES)
    for number in range(36):
        span_s = 60 * (80 * DAY_S / 60) ** (number / 35)
        since = now - span_s - chance.uniform(0, _SPAN_S - span_s)
        filters = chance.choice([{}, {}, {"function": "chat"}, {"outcome": FAULTS}])
        yield Query(page, since=since, until=since + span_s, **filters)


def compare_pages(small: Dashboard, large: Dashboard) -> None:
    """Time the drawing of each page from scratch, on the two stores in turns."""
    pages = "overview", "failures", "functions", "resources", "deploys", "visitors"
    loop = asyncio.new_event_loop()
    measures = {"A page of calls": lists_of_calls, "One call by id": single_calls}
    measures |= {f"A range of {page}": partial(zoomed_ranges, page, time.time()) for page in pages}
    for title, queries in measures.items():
        results = []
        for first, second, zone in zip(
            queries(small.source.store()), queries(large.source.store()), itertools.cycle(_ZONES)
        ):
            drawings = {
                "small": partial(draw, small, first, zone, loop),
                "large": partial(draw, large, second, zone, loop),
            }
            took = microseconds(drawings, 1, 5)
            results.append((took["large"] / took["small"], took["large"] / 1000, second._as_link()))
        ratios, times_ms, _ = zip(*results, strict=True)
        say(
            f"{title}, {len(results)} cases: median {statistics.median(ratios):.1f} x, "
            f"worst {max(ratios):.1f} x, {sum(ratio > 3 for ratio in ratios)} over 3 x; "
            f"{statistics.median(times_ms):.0f} ms at the median, {max(times_ms):.0f} at worst"
        )
        for ratio, time_ms, link in sorted(results, reverse=True)[:5]:
            if ratio > 3:
                say(f"  {ratio:.1f} x, {time_ms:.0f} ms: {link}")


def dashboard_of(manager: GPUResourceManager) -> Dashboard:
    return Dashboard(RunningApp(manager._engine), Authorizer(manager.settings))


def overview_bytes(manager: GPUResourceManager) -> int:
    """Return the size of the largest first answer for the Overview, over the named ranges."""
    bodies = ({"token": "t", "query": f"range={name}"} for name in RANGES)
    answers = [asyncio.run(dashboard_of(manager).act("view", body, None))[1] for body in bodies]
    assert all("Calls by outcome" in answer["parts"]["page"]["html"] for answer in answers)
    return max(len(json.dumps(answer)) for answer in answers)


def worst_percentile_error(store: Store) -> float:
    errors = []
    for name, totals in summaries.summarise(store, Selection(0, time.time())).by_function.items():
        rows = store.query(
            "SELECT run_s FROM calls WHERE function = :f AND run_s NOT NULL ORDER BY 1", f=name
        )
        for percent, found in zip(summaries.PERCENTILES, totals.percentiles, strict=True):
            errors.append(abs(found / rows[math.ceil(len(rows) * percent / 100) - 1][0] - 1))
    return max(errors)


async def cpu_seconds(manager: GPUResourceManager, queries: list[str]) -> float:
    """Return the process's CPU time while a viewer polls each query as the page does, and calls go on."""
    dashboard, work = dashboard_of(manager), zerogpu_decorator(len, manager=manager)
    bodies = [{"token": "t", "query": query, "zone": "UTC", "have": {}} for query in queries]

    async def poll(body: dict) -> None:
        answer = json.loads(json.dumps((await dashboard.act("view", body, None))[1]))
        body["have"] |= {name: part["version"] for name, part in answer["parts"].items()}

    async def viewer(number: int) -> None:
        await asyncio.sleep(number / len(bodies))
        for _ in range(_WATCHED_S):
            await asyncio.gather(poll(bodies[number]), asyncio.sleep(1))

    for body in bodies:  # Opening the page is not counted.
        await poll(body)
    began = time.process_time()
    viewers = asyncio.gather(*map(viewer, range(len(bodies))))
    for _ in range(2 * _WATCHED_S):
        work("")
        await asyncio.sleep(0.5)
    await viewers
    return time.process_time() - began


def compare_crowds(manager: GPUResourceManager) -> None:
    pages, ranges = ("overview", "calls", "failures", "functions", "resources"), ("1h", "24h", "7d", "90d")
    crowds = {
        "of one page": [""] * 20,
        "of 20 different pages and ranges": [
            f"page={page}&range={name}" for page in pages for name in ranges
        ],
    }

    def cost_ms(queries: list[str]) -> float:
        return asyncio.run(cpu_seconds(manager, queries)) / _WATCHED_S * 1000

    idle_ms = cost_ms([])
    one_ms = cost_ms([""]) - idle_ms
    for title, queries in crowds.items():
        crowd_ms = cost_ms(queries) - idle_ms
        say(f"20 viewers {title}: {crowd_ms / one_ms:.2f} x one ({crowd_ms:.1f} against {one_ms:.1f} ms/s)")


def restore() -> None:
    """100,000 calls, in a segment every ten minutes for 89 days, before and after merging."""
    with tempfile.TemporaryDirectory() as folder:
        now, archive = time.time(), Archive(Path(folder))
        calls = list(traffic.calls(100_000, now - _SPAN_S, now))
        calls.sort(key=lambda call: call.started_at)
        for start in range(0, len(calls), 8):
            segments.write(archive.folder, Batch(calls[start : start + 8]))
        for state in ("as written", "merged"):
            with contextlib.closing(Store(None)) as store:
                files, began = len(os.listdir(folder)), time.perf_counter()
                list(archive.restore(store, since=0))
                say(f"Restoring {files:,} files, {state}: {time.perf_counter() - began:.1f} s")
                assert store.query("SELECT count(*) FROM calls") == [(len(calls),)]
                for _ in range(2):
                    list(archive.prune_and_merge(store, 0, math.inf, now))


def local(folder: Path) -> None:
    fill(folder)
    paths = [folder / size / "history.sqlite3" for size in _SIZES]
    with manager_with(paths[0]) as small, manager_with(paths[1]) as large:
        compare_pages(dashboard_of(small), dashboard_of(large))
        say(f"The Overview's payload: at most {overview_bytes(large) / 1000:.0f} kB")
        store = large._engine.history.store()
        say(f"Percentiles: within {100 * worst_percentile_error(store):.2f} % of exact")
        say(f"Store of 1,000,000 calls: {store.size_bytes() / 2**20:.0f} MB")
        compare_crowds(large)
    restore()


def emulated() -> None:
    """One visitor is served while another takes the queue's one place, so a queued poll would show."""
    import gradio as gr
    import httpx
    from gradio_client import Client

    with scratch_manager(token="t") as manager:
        running, done = manager.get_statistics, threading.Event()
        with gr.Blocks(analytics_enabled=False) as demo:
            gr.Button().click(zerogpu_decorator(lambda: time.sleep(0.3), manager=manager), api_name="run")
            stats_tab(public=True, manager=manager)
        url = demo.launch(prevent_thread_lock=True, quiet=True)[1]

        def viewer() -> int:
            polls = 0
            with httpx.Client() as client:
                while not done.wait(1):
                    client.post(f"{url}gradio_api/gpu-dash/actions/view", json={}).raise_for_status()
                    polls += 1
            return polls

        with ThreadPoolExecutor(20) as pool:
            viewers, client, errors = [pool.submit(viewer) for _ in range(20)], Client(url, verbose=False), []
            for _ in range(25):
                first = client.submit(api_name="/run")
                while not (running()["active_contexts"] or first.done()):
                    time.sleep(0.005)
                errors += [job.exception() for job in (client.submit(api_name="/run"), first)]
            done.set()
        say(
            f"Visitors refused, with a queue of {demo._queue.max_size} and 20 viewers: "
            f"{sum(map(bool, errors))} of {len(errors)}, during {sum(v.result() for v in viewers)} polls"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stores", type=Path, help="a folder in which to keep the stores for the next run")
    stores = parser.parse_args().stores
    with (
        open(os.devnull, "w") as nowhere,
        contextlib.redirect_stdout(nowhere),
        tempfile.TemporaryDirectory() as scratch,
    ):
        emulated() if environment.is_emulated() else local(stores or Path(scratch))
