"""Defines the actions that the dashboard's page can ask for, and checks the role that each one needs."""

from __future__ import annotations

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from ..errors import SettingsError
from ..history import export, search
from ..history.recovery import retry_if_replaced
from ..runtime import live_settings
from ..runtime.engine import Engine
from ..runtime.self_test.run import SelfTest
from . import auth
from .auth import Authorizer, Role
from .cache import Drawing
from .pages import page_for
from .query import BadRequest, Query, parse_zone
from .screen import Screen
from .sources import DataSource
from .view import View

Answer = dict[str, Any]


class Request(NamedTuple):
    body: dict[str, Any]
    """What the client sent. Nothing in it is trusted."""
    query: Query
    is_maintainer: bool
    http_request: Any


class Dashboard:
    """Answers the requests of the Stats tab, and of the page of its own."""

    def __init__(self, source: DataSource, access: Authorizer) -> None:
        self.source, self.access = source, access
        self._screen = Screen(source)

    async def act(self, name: str, body: dict[str, Any], http_request: Any) -> tuple[int, Answer]:
        """Run one of `ACTIONS` if the viewer may, and return the HTTP status and the answer."""
        action, role = ACTIONS[name], self.access.role(body.get("token"), http_request)
        status, answer = 403, {}
        try:
            if role >= action.role:
                query = Query.parse(body.get("query", ""))
                if role is Role.MAINTAINER or not (
                    query.is_about_private_details or page_for(query).is_private
                ):
                    request = Request(body, query, role is Role.MAINTAINER, http_request)
                    status, answer = 200, await action.run(self, request)
        except (BadRequest, SettingsError) as error:
            status, answer = 400, {"error": str(error)}
        parts = answer.pop("parts", {}) | {"access": self._access_part(role, status, body, http_request)}
        have = body["have"] if isinstance(body.get("have"), dict) else {}
        changed = {
            key: {"html": part.html, "version": part.version}
            for key, part in parts.items()
            if have.get(key) != part.version
        }
        return status, answer | {"role": role.name.lower(), "parts": changed}

    def _access_part(self, role: Role, status: int, body: dict[str, Any], http_request: Any) -> Drawing:
        can_sign_in = auth.offers_sign_in() and auth.has_session(http_request)
        return _draw_access(
            role=role.name.lower(),
            is_refused=status == 403,
            has_typed=bool(body.get("token")),
            is_signed_in=auth.is_maintainer(http_request),
            can_sign_in=can_sign_in,
            help=self.access.access_help(can_sign_in),
        )

    async def _view(self, request: Request) -> Answer:
        zone = parse_zone(request.body.get("zone"))
        return {
            "parts": await self._screen.parts(request.query, zone, request.is_maintainer),
            "now": time.time(),
        }

    async def _export(self, request: Request) -> Answer:
        """Return one page of an export, and the query for the next page, or `None` after the last."""
        if (kind := request.body.get("format")) not in export.FORMATS:
            raise BadRequest(f"format must be {' or '.join(export.FORMATS)}.")
        return await asyncio.to_thread(retry_if_replaced, lambda: self._export_page(request.query, kind))

    def _export_page(self, query: Query, kind: str) -> Answer:
        engine, view = self.source.engine, View(self.source, query, parse_zone("UTC"), is_maintainer=True)
        is_partial = engine is not None and engine.history.is_restoring
        try:
            calls, after = search.find_calls(view.store, view.call_filter, "oldest", query.after, export.PAGE)
        except ValueError:
            raise BadRequest("after is not a position in this export.") from None
        text = export.rows(list(map(self.source.messages().restore, calls)), kind)
        # The later pages get the first page's range, which would otherwise move as time passes.
        same_range = query._replace(since=view.selection.since, until=view.selection.until)
        return {
            "text": text if query.after else export.header(kind) + text,
            "calls": len(calls),
            "is_partial": is_partial,
            "next": after and same_range.link(after=after),
        }

    async def _cancel(self, request: Request) -> Answer:
        calls = [call for call in self._engine().calls() if call.id == request.body.get("id")]
        was_cancelled = any(call.cancel("a maintainer stopped it in the dashboard") for call in calls)
        self._screen.forget()
        return {"cancelled": was_cancelled}

    async def _change_settings(self, request: Request) -> Answer:
        await asyncio.to_thread(live_settings.apply_edits, self._engine(), request.body.get("edits"))
        self._screen.forget()
        return {}

    async def _test_alert(self, request: Request) -> Answer:
        if (outbox := self._engine().outbox) is None:
            raise BadRequest("No webhook is set. Put its address in GPU_DASH_WEBHOOK_URL.")
        delivery = await asyncio.to_thread(outbox.send_test, self._engine().verdict().word)
        self._screen.forget()
        return {"answer": delivery.describe(), "has_arrived": delivery.has_arrived}

    async def _self_test(self, request: Request) -> Answer:
        engine = self._engine()
        if engine.self_test is not None and engine.self_test.report is None:
            raise BadRequest("A self-test is already running.")
        engine.self_test = SelfTest(engine, request.http_request, request.body.get("has_hub_token") is True)
        self._screen.forget()
        return {}

    def _engine(self) -> Engine:
        if self.source.engine is None:
            raise BadRequest("No app is running.")
        return self.source.engine


@functools.cache
def _draw_access(**values: object) -> Drawing:
    return Drawing.from_template("parts/access.html", **values)


class Action(NamedTuple):
    role: Role
    """The lowest role that may run the action. A query about private details always needs a maintainer."""
    run: Callable[[Dashboard, Request], Awaitable[Answer]]


ACTIONS = {
    "view": Action(Role.VIEWER, Dashboard._view),
    "export": Action(Role.MAINTAINER, Dashboard._export),
    "cancel": Action(Role.MAINTAINER, Dashboard._cancel),
    "change_settings": Action(Role.MAINTAINER, Dashboard._change_settings),
    "test_alert": Action(Role.MAINTAINER, Dashboard._test_alert),
    "self_test": Action(Role.MAINTAINER, Dashboard._self_test),
}
