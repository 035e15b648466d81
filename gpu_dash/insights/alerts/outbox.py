"""Sends the app's alerts, and stores what it has sent in the history, so that a restart repeats nothing."""

from __future__ import annotations

import contextlib
import json
import logging
import math
import os
import threading
import time
from typing import Any
from urllib.parse import urlencode

from ...core import clock
from ...history import Store
from ...history.events import table as events
from ...history.events.recorder import EventRecorder
from ...history.events.table import Event
from . import webhook
from .messages import Alert
from .webhook import Delivery

RETRY_FAILED_S = 300
"""An alert that the webhook did not take is tried again after this long, if its cause is still there."""
_STORE_SIGHTING_EVERY_S = 300

log = logging.getLogger("gpu_dash")


class Outbox:
    def __init__(self, url: str, recorder: EventRecorder) -> None:
        self.page_url: str | None = None
        """The address of the dashboard's own page, if the app serves it."""
        self.last_delivery: Delivery | None = None
        self.has_news = threading.Event()
        """Set when an alert has been sent, so that the history can be saved before a crash loses that."""
        self._url, self._recorder = url, recorder
        self._sent: dict[str, Event] = {}
        self._retry_at: dict[str, float] = {}

    def load(self, store: Store) -> None:
        """Read what earlier runs and other replicas have sent."""
        for event in events.select(store, events.ALERT):
            if event.key not in self._sent or event.until > self._sent[event.key].until:
                self._sent[event.key] = event
        for event in events.select(store, events.DELIVERY):
            if self.last_delivery is None or event.until > self.last_delivery.at:
                with contextlib.suppress(KeyError):
                    self.last_delivery = Delivery._make(event.fields()[name] for name in Delivery._fields)

    def last_sent(self, key: str) -> Event | None:
        return self._sent.get(key)

    def count_sent(self, prefix: str, since: float) -> int:
        return sum(key.startswith(prefix) and event.at >= since for key, event in self._sent.copy().items())

    def alert(self, event: str, verdict: str, reason: str, **query: str | None) -> Alert:
        """Return an alert whose link opens the dashboard at `query`.

        Give at most one key, because Slack needs "&" escaped, and other chats need it as it is.
        """
        space = os.environ.get("SPACE_ID") or None
        given = {key: value for key, value in query.items() if value}
        link = self.page_url and f"{self.page_url}?{urlencode(given)}".removesuffix("?")
        link = link or (space and f"https://huggingface.co/spaces/{space}")
        return Alert(event, verdict, reason, space, link, query.get("call"))

    def send_once(self, key: str, alert: Alert, quiet_s: float = math.inf) -> None:
        """Send an alert whose cause is there now, unless that cause was also seen in the last `quiet_s`."""
        now, sent = time.time(), self._sent.get(key)
        if sent is None or now - sent.until >= quiet_s:
            self.send(key, alert)
        elif now - sent.until >= _STORE_SIGHTING_EVERY_S:
            self._remember(sent._replace(until=now))

    def send(self, key: str, alert: Alert, **facts: Any) -> Event | None:
        """Send an alert, and store `facts` with it. Return `None` if it surely has not arrived."""
        if clock.now() < self._retry_at.get(key, -math.inf):
            return None
        delivery = self._note(webhook.deliver(self._url, alert))
        if not delivery.has_arrived:
            log.warning("An alert could not be sent to GPU_DASH_WEBHOOK_URL. %s", delivery.describe())
        if not delivery.may_have_arrived:
            self._retry_at[key] = clock.now() + RETRY_FAILED_S
            return None
        self._remember(sent := Event(events.ALERT, key, delivery.at, delivery.at, json.dumps(facts)))
        self.has_news.set()
        return sent

    def amend(self, sent: Event, **facts: Any) -> Event:
        """Replace the facts that are stored with an alert."""
        self._remember(amended := sent._replace(until=time.time(), data=json.dumps(facts)))
        return amended

    def send_test(self, verdict: str) -> Delivery:
        return self._note(
            webhook.post(self._url, self.alert("test", verdict, "A maintainer sent this test."))
        )

    def _remember(self, event: Event) -> None:
        self._sent[event.key] = event
        self._recorder.add(event)

    def _note(self, delivery: Delivery) -> Delivery:
        self.last_delivery = delivery
        self._recorder.add(Event(events.DELIVERY, "", 0, delivery.at, json.dumps(delivery._asdict())))
        return delivery
