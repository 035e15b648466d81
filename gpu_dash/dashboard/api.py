"""Answers the Stats tab's requests. An answer holds all that the viewer may see, and any action's result."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ..history import export
from ..insights import summaries
from . import auth, markup
from .auth import Authorizer, Role
from .cache import RANGES, HistorySource, Overview, Overviews, with_error_text

_LIVE_FRESH_S = 0.95
_DRAWING_WAIT_S = 2.0


class LiveApp(NamedTuple):
    """Callbacks that let the Stats tab read and control the running app. `gpu-dash serve` passes stubs."""

    panels: Callable[[bool], dict[str, str]]
    cancel: Callable[[str], bool]
    settings: Callable[[], dict[str, str]] = dict
    """Returns the settings panels."""
    change: Callable[[object], str | None] = lambda asked: "No app is running."


class View:
    def __init__(
        self, access: Authorizer, history: HistorySource, overviews: Overviews, app: LiveApp
    ) -> None:
        self._access, self._history, self._overviews, self._app = access, history, overviews, app
        self._live: dict[bool, tuple[float, dict[str, str]]] = {}
        self._drawing_live: set[bool] = set()

    async def answer(self, query: object, request: Any) -> dict[str, Any]:
        """Return the answer to one request. `query` comes from the client, so nothing in it is trusted.

        The work runs on asyncio's threads, not Gradio's. The app's calls can occupy all of Gradio's threads,
        just when the tab is needed most.
        """
        asked = query if isinstance(query, dict) else {}
        role = self._access.role(asked.get("token"), request)
        maintainer = role is Role.MAINTAINER
        answer: dict[str, Any] = {"role": role.value}
        if not maintainer:
            answer |= {"help": self._access.access_help(), "sign_in": auth.offers_sign_in()}
        if role is Role.STRANGER:
            return answer
        span = asked["range"] if asked.get("range") in list(RANGES) else next(iter(RANGES))
        function = asked["function"] if asked.get("function") in self._overviews.names else None
        if maintainer and asked.get("export") in export.FORMATS:
            page = await asyncio.to_thread(self._export, asked["export"], span, function, asked.get("after"))
            return answer | page
        if maintainer and isinstance(asked.get("cancel"), str):
            answer["cancelled"] = self._app.cancel(asked["cancel"])
            self._live.clear()
        if maintainer and "change" in asked:
            answer["refusal"] = await asyncio.to_thread(self._app.change, asked["change"])
        overviews = self._overviews
        overview = overviews.fresh(span, function) or await self._drawn(span, function)
        answer["panels"] = await self._live_panels(maintainer)
        if maintainer and asked.get("settings") is True:
            answer["panels"] = answer["panels"] | self._app.settings()
        if overview is not None and (version := f"{overview.version} {role.value}") != asked.get("have"):
            answer["panels"] = answer["panels"] | overview.panels[maintainer]
            answer |= {"version": version, "charts": overview.charts, "functions": overviews.names}
        elif overview is None:
            answer["panels"] = answer["panels"] | {
                "failures": markup.empty("History cannot be read right now.")
            }
        return answer | {"now": time.time()}

    async def _drawn(self, span: str, function: str | None) -> Overview | None:
        """Start drawing an `Overview`, wait briefly for it, and return the newest overview in the cache.

        The same answer carries the app's health status, which must not wait for a slow disk. If the wait ends
        first, the drawing continues, and a later poll gets the result.
        """
        drawing = asyncio.get_running_loop().run_in_executor(None, self._overviews.draw, span, function)
        await asyncio.wait([drawing], timeout=_DRAWING_WAIT_S)
        return self._overviews.latest(span, function)

    async def _live_panels(self, maintainer: bool) -> dict[str, str]:
        """Return the live panels. If a GPU driver hangs, one request waits, and others get cached panels."""
        now, (made_at, panels) = time.monotonic(), self._live.get(maintainer, (-math.inf, {}))
        if now >= made_at + _LIVE_FRESH_S and not (panels and maintainer in self._drawing_live):
            self._drawing_live.add(maintainer)
            try:
                panels = await asyncio.to_thread(self._app.panels, maintainer)
            finally:
                self._drawing_live.discard(maintainer)
            self._live[maintainer] = now, panels
        return panels

    def _export(self, kind: str, span: str, function: str | None, after: object) -> dict[str, Any]:
        """Return one page of an export. The client asks again with the page's `after`, until that is null."""
        store, head = self._history.store(), ""
        match after:
            case [int() | float() as at, str() as call_id] if abs(at) < 2**53 and call_id.isascii():
                pass
            case _:
                at, call_id = summaries.window(store, RANGES[span].span_s, time.time()).since, ""
                head = export.header(kind)
        texts = self._history.error_texts()
        calls = [
            with_error_text(call, texts) for call in store.calls_after(at, call_id, export.PAGE, function)
        ]
        more = len(calls) == export.PAGE
        return {
            "text": head + export.rows(calls, kind),
            "after": [calls[-1].started_at, calls[-1].id] if more else None,
        }
