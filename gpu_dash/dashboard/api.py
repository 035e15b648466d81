"""The tab's one handler: what this viewer may see or do, gathered into one answer."""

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
from .cache import RANGES, Overview, Overviews, Past, with_text

_LIVE_FRESH_S = 0.95
_DRAWING_WAIT_S = 2.0


class Present(NamedTuple):
    """The running app, if there is one."""

    panels: Callable[[bool], dict[str, str]]
    cancel: Callable[[str], bool]
    settings: Callable[[], dict[str, str]] = dict
    """The panels of the settings."""
    change: Callable[[object], str | None] = lambda asked: "No app is running."


class View:
    def __init__(self, access: Authorizer, past: Past, overviews: Overviews, present: Present) -> None:
        self._access, self._past, self._overviews, self._present = access, past, overviews, present
        self._live: dict[bool, tuple[float, dict[str, str]]] = {}
        self._drawing_live: set[bool] = set()

    async def answer(self, query: object, request: Any) -> dict[str, Any]:
        """`query` is whatever a client sent, so nothing in it is trusted.

        Work is done on asyncio's threads: calls can fill Gradio's, and that is when the tab is needed most.
        """
        asked = query if isinstance(query, dict) else {}
        role = self._access.role(asked.get("token"), request)
        maintainer = role is Role.MAINTAINER
        answer: dict[str, Any] = {"role": role.value}
        if not maintainer:
            answer |= {"help": self._access.how_to_get_in(), "sign_in": auth.is_offered()}
        if role is Role.STRANGER:
            return answer
        span = asked["range"] if asked.get("range") in list(RANGES) else next(iter(RANGES))
        function = asked["function"] if asked.get("function") in self._overviews.names else None
        if maintainer and asked.get("export") in export.FORMATS:
            page = await asyncio.to_thread(self._export, asked["export"], span, function, asked.get("after"))
            return answer | page
        if maintainer and isinstance(asked.get("cancel"), str):
            answer["cancelled"] = self._present.cancel(asked["cancel"])
            self._live.clear()
        if maintainer and "change" in asked:
            answer["refusal"] = await asyncio.to_thread(self._present.change, asked["change"])
        overviews = self._overviews
        overview = overviews.fresh(span, function) or await self._drawn(span, function)
        answer["panels"] = await self._live_panels(maintainer)
        if maintainer and asked.get("settings") is True:
            answer["panels"] = answer["panels"] | self._present.settings()
        if overview is not None and (version := f"{overview.version} {role.value}") != asked.get("have"):
            answer["panels"] = answer["panels"] | overview.panels[maintainer]
            answer |= {"version": version, "charts": overview.charts, "functions": overviews.names}
        elif overview is None:
            answer["panels"] = answer["panels"] | {
                "failures": markup.empty("History cannot be read right now.")
            }
        return answer | {"now": time.time()}

    async def _drawn(self, span: str, function: str | None) -> Overview | None:
        """The verdict must not wait for a slow disk. The drawing goes on, for a later poll to find."""
        drawing = asyncio.get_running_loop().run_in_executor(None, self._overviews.draw, span, function)
        await asyncio.wait([drawing], timeout=_DRAWING_WAIT_S)
        return self._overviews.latest(span, function)

    async def _live_panels(self, maintainer: bool) -> dict[str, str]:
        """While a driver hangs, one thread waits for it, and viewers make do with the last panels."""
        now, (made_at, panels) = time.monotonic(), self._live.get(maintainer, (-math.inf, {}))
        if now >= made_at + _LIVE_FRESH_S and not (panels and maintainer in self._drawing_live):
            self._drawing_live.add(maintainer)
            try:
                panels = await asyncio.to_thread(self._present.panels, maintainer)
            finally:
                self._drawing_live.discard(maintainer)
            self._live[maintainer] = now, panels
        return panels

    def _export(self, kind: str, span: str, function: str | None, after: object) -> dict[str, Any]:
        """One page. The client asks again with its `after`, until that is null."""
        store, head = self._past.store(), ""
        match after:
            case [int() | float() as at, str() as call_id] if abs(at) < 2**53 and call_id.isascii():
                pass
            case _:
                at, call_id = summaries.window(store, RANGES[span].span_s, time.time()).since, ""
                head = export.head(kind)
        texts = self._past.error_texts()
        calls = [with_text(call, texts) for call in store.calls_after(at, call_id, export.PAGE, function)]
        more = len(calls) == export.PAGE
        return {
            "text": head + export.rows(calls, kind),
            "after": [calls[-1].started_at, calls[-1].id] if more else None,
        }
