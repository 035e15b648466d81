"""Puts together what a viewer sees: the menus, the verdict, one page, and that page's live panels."""

from __future__ import annotations

from datetime import tzinfo
from functools import lru_cache, partial

from . import live
from .cache import Drawing, Entry, QuickCache, ThreadedCache, wait_for
from .pages import PAGES, Page, page_for
from .query import RANGES, Query
from .sources import DataSource
from .view import View


class Screen:
    def __init__(self, source: DataSource) -> None:
        self._source = source
        self._quick, self._of_devices = QuickCache(), ThreadedCache()
        # Maintainers have a thread of their own, so that public viewers cannot keep them waiting.
        self._of_history = {is_maintainer: ThreadedCache() for is_maintainer in (True, False)}

    async def parts(self, query: Query, zone: tzinfo, is_maintainer: bool) -> dict[str, Drawing]:
        """Return the HTML of each part, by the name of its place in the frame or in the page."""
        source, page = self._source, page_for(query)
        panels = page.live_panels if source.engine is not None else ()
        view, has_devices = View(source, query, zone, is_maintainer), "devices" in panels
        # Both drawings begin before either is awaited, so a slow disk and a slow driver do not add up.
        body = self._request_page(page, view)
        devices = self._of_devices.request("devices", partial(live.devices, source)) if has_devices else None
        parts = {
            "page": await wait_for(body) or Drawing.from_template("pages/slow.html", page=page, view=view)
        }
        if has_devices:
            parts["devices"] = await wait_for(devices) or Drawing.from_template(
                "parts/devices.html", meters=None
            )
        for name in ("verdict", "warnings", *(name for name in panels if name != "devices")):
            parts[name] = self._quick.get(
                (name, is_maintainer), partial(live.PANELS[name], source, is_maintainer)
            )
        offered = tuple(
            key
            for key, each in PAGES.items()
            if (is_maintainer or not each.is_private) and each.is_offered(source)
        )
        functions, chosen_range = tuple(source.function_names()), query.range or source.default_range
        return parts | _draw_controls(query, offered, functions, chosen_range, is_maintainer)

    def forget(self) -> None:
        """Draw everything again at the next request, because a maintainer has changed something."""
        self._quick.clear()
        _draw_controls.cache_clear()
        for cache in (self._of_devices, *self._of_history.values()):
            cache.clear()

    def _request_page(self, page: Page, view: View) -> Entry | None:
        if not page.shows_history:
            return self._of_devices.request(page.title, partial(page.draw, view))
        cache, key = self._of_history[view.is_maintainer], (view.query, view.zone)
        return cache.request(key, partial(self._draw_history, page, view), self._source.revision())

    def _draw_history(self, page: Page, view: View) -> str:
        self._source.remember_overall_facts(view.store)
        return page.draw(view)


@lru_cache(maxsize=64)
def _draw_controls(
    query: Query, pages: tuple[str, ...], functions: tuple[str, ...], chosen_range: str, is_maintainer: bool
) -> dict[str, Drawing]:
    values = {
        "query": query,
        "pages": {key: PAGES[key] for key in pages},
        "has_selection": query.call is None and PAGES[query.page].shows_history,
        "ranges": RANGES,
        "chosen_range": chosen_range,
        "functions": list(functions),
        "is_maintainer": is_maintainer,
    }
    return {name: Drawing.from_template(f"parts/{name}.html", **values) for name in ("menu", "selection")}
