"""Serves the Stats tab from stored history, with no running app, for `gpu-dash serve`."""

from __future__ import annotations

import time
from functools import cache, partial

from ..config.settings import Settings
from ..core.records import CallRecord
from ..durations import learner
from ..errors import GPUDashError
from ..history import Store
from ..history.snapshot import Snapshot
from ..insights.advice import App
from . import markup, tab
from .api import LiveApp, View
from .auth import Authorizer
from .cache import RANGES, Overviews
from .panels import live
from .panels.advice import Adviser

_LABEL = "Stats"


class _Stored:
    revision = 0

    def __init__(self, store: Store) -> None:
        self._store = store

    def store(self) -> Store:
        return self._store

    def recent(self, limit: int) -> list[CallRecord]:
        return []

    def error_texts(self) -> dict[str, str | None]:
        return {}


def serve(snapshot: Snapshot, settings: Settings, host: str, port: int | None) -> None:
    import gradio as gr

    history, access, now = _Stored(snapshot.store), Authorizer(settings), time.time()
    last_at = next((call.started_at for call in snapshot.store.latest_calls(1)), None)
    last = "It has no calls." if last_at is None else f"The last call was {markup.ago(last_at)}."
    panels = {
        "verdict": live.banner("idle", "Stored history", f"As it was at {markup.moment(now)}. {last}"),
        "storage": "".join(map(markup.warning, snapshot.problems)),
    }
    adviser = Adviser(
        lambda: App(settings, is_durable=True), cache(partial(learner.from_store, snapshot.store))
    )
    view = View(
        access,
        history,
        Overviews(history, {}, lambda: False, adviser),
        LiveApp(lambda _: panels, lambda _: False),
    )
    # Open with the shortest range that is more than twice the age of the last call.
    spans = [name for name, (span_s, _) in RANGES.items() if span_s > 2 * (now - (last_at or now))]
    with gr.Blocks(title="gpu_dash", analytics_enabled=False) as page:
        tab.attach(page, _LABEL, view, stored=True, firstRange=(spans or list(RANGES)[-1:])[0])
    try:
        url = page.launch(
            server_name=host, server_port=port, prevent_thread_lock=True, quiet=True, ssr_mode=False
        )[1]
    except OSError as error:
        raise GPUDashError(f"Cannot listen on {host}. Give another --port or --host. {error}") from None
    print(f"* Serving stored history at {url}", flush=True)
    tab.print_link(_LABEL, url, access)
    page.block_thread()
