"""What the Stats tab and its history cost, on made-up calls. Under the emulator: whom it turns away."""

from __future__ import annotations

import asyncio
import contextlib
import json
import math
import os
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpu_dash import GPUResourceManager, stats_tab, zerogpu_decorator
from gpu_dash.core import environment
from gpu_dash.dashboard.api import LiveApp, View
from gpu_dash.dashboard.auth import Authorizer
from gpu_dash.dashboard.cache import RANGES, Overviews
from gpu_dash.dashboard.panels import live
from gpu_dash.dashboard.panels.advice import Adviser
from gpu_dash.history import Store
from gpu_dash.history.archive import segments
from gpu_dash.history.archive.folder import Archive
from gpu_dash.history.rows import DAY_S, Batch
from gpu_dash.insights import summaries

from . import traffic
from .speed import microseconds, say
from .stress import scratch_manager

_SPAN_S = 89 * DAY_S
_WATCHED_S = 60


def view_of(manager: GPUResourceManager) -> View:
    """A new one has drawn nothing yet."""
    engine = manager._engine
    app = LiveApp(lambda maintainer: live.panels(engine, maintainer, None), manager.cancel)
    overviews = Overviews(
        engine.history, engine.registry.specs, lambda: True, Adviser(engine.app, engine.learners)
    )
    return View(Authorizer(engine.settings), engine.history, overviews, app)


def refresh(manager: GPUResourceManager) -> int:
    """Returns the bytes of the answer."""
    return len(json.dumps(asyncio.run(view_of(manager).answer({"token": "t", "range": "90 days"}, None))))


def worst_percentile_error(store: Store) -> float:
    window, errors = summaries.window(store, 90 * DAY_S, time.time()), []
    for name, totals in summaries.summarise(store, window).by_function.items():
        rows = store.query(
            "SELECT run_s FROM calls WHERE function = :f AND run_s NOT NULL ORDER BY 1", f=name
        )
        for percent, found in zip(summaries.PERCENTILES, totals.percentiles, strict=True):
            errors.append(abs(found / rows[math.ceil(len(rows) * percent / 100) - 1][0] - 1))
    return max(errors)


async def server_seconds(manager: GPUResourceManager, ranges: list[str]) -> float:
    """The time spent answering one viewer for each range, who poll as the page does while calls go on."""
    view, spent, work = view_of(manager), [], zerogpu_decorator(len, manager=manager)

    async def viewer(number: int) -> None:
        await asyncio.sleep(number / len(ranges))
        query = {"token": "t", "range": ranges[number]}
        query["have"] = (await view.answer(query, None)).get("version", "")  # Opening is not counted.
        for _ in range(_WATCHED_S):
            await asyncio.sleep(1)
            began = time.perf_counter()
            query["have"] = (await view.answer(query, None)).get("version") or query.get("have", "")
            spent.append(time.perf_counter() - began)

    viewers = asyncio.gather(*map(viewer, range(len(ranges))))
    while not viewers.done():
        work("")
        await asyncio.sleep(0.5)
    await viewers
    return sum(spent)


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


def local() -> None:
    now = time.time()
    with scratch_manager(token="t") as small, scratch_manager(token="t") as large:
        for manager, count in ((small, 10_000), (large, 1_000_000)):
            traffic.fill(manager._engine.history.store(), count, now - _SPAN_S, now)
        took = microseconds({"small": lambda: refresh(small), "large": lambda: refresh(large)}, 5, 15)
        say(
            f"Refresh of 90 days, 1,000,000 calls: {took['large'] / took['small']:.2f} x 10,000 calls "
            f"({took['large'] / 1000:.0f} against {took['small'] / 1000:.0f} ms)"
        )
        say(f"Its payload: {refresh(large) / 1000:.0f} kB")
        store = large._engine.history.store()
        say(f"Percentiles: within {100 * worst_percentile_error(store):.2f} % of exact")
        say(f"Store of 1,000,000 calls: {store.size_bytes() / 2**20:.0f} MB")
        crowds = {"one": ["15 min"], "on one range": ["15 min"] * 20, "on all seven": (list(RANGES) * 3)[:20]}
        spent = {n: asyncio.run(server_seconds(large, r)) / _WATCHED_S * 1000 for n, r in crowds.items()}
        for name in list(crowds)[1:]:
            ratio = spent[name] / spent["one"]
            say(f"20 viewers {name}: {ratio:.2f} x one ({spent[name]:.1f} against {spent['one']:.1f} ms/s)")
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
                    client.post(f"{url}gradio_api/run/gpu_dash_1", json={"data": [{}]}).raise_for_status()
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
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        (emulated if environment.is_emulated() else local)()
