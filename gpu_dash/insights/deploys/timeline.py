"""Reads the app's runs from the store, and groups them into deploys."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from ...history import Store
from ...history.events import table as events
from ...history.selection import Selection
from . import changes
from .fingerprint import Facts


class Mention(NamedTuple):
    """What is needed to name a deploy and link to it. It stays usable after the store is closed."""

    id: str
    key: str
    summary: str


@dataclass
class Deploy:
    """Consecutive runs with one fingerprint. Going back to an earlier fingerprint is a deploy with its id."""

    store: Store = field(repr=False)
    id: str
    started_at: float
    starts: int
    """How many times the app started. Restarts and replicas both count."""
    previous: Deploy | None = field(repr=False)
    is_rollback: bool
    replaced_at: float = math.inf
    returned_at: float = math.inf
    """When the next deploy with this id began. Until then, a call with the id is this deploy's."""

    @property
    def key(self) -> str:
        """Tells this deploy from others with its id, in a link."""
        return f"{self.id}-{math.ceil(self.started_at)}"

    @cached_property
    def facts(self) -> Facts:
        stored = events.select(self.store, events.FINGERPRINT, self.id)
        return {name: str(value) for each in stored for name, value in each.fields().items()}

    @cached_property
    def changes(self) -> list[changes.Change]:
        if self.previous is None or not (self.previous.facts and self.facts):
            return []
        return changes.between(self.previous.facts, self.facts)

    @property
    def summary(self) -> str:
        if self.previous is None:
            return "the first deploy on record"
        if not self.changes:
            return "its changes are no longer stored"
        return ("back to an earlier deploy; " if self.is_rollback else "") + changes.summarize(self.changes)


def read(store: Store) -> list[Deploy]:
    """Return the stored deploys, newest first."""
    deploys: list[Deploy] = []
    last_with_id: dict[str, Deploy] = {}
    for deploy_id, group in itertools.groupby(events.select(store, events.RUN), key=lambda run: run.key):
        runs, previous = list(group), deploys[-1] if deploys else None
        deploy = Deploy(store, deploy_id, runs[0].at, len(runs), previous, deploy_id in last_with_id)
        if previous is not None:
            previous.replaced_at = deploy.started_at
        if deploy.is_rollback:
            last_with_id[deploy_id].returned_at = deploy.started_at
        deploys.append(deploy)
        last_with_id[deploy_id] = deploy
    return deploys[::-1]


def find(deploys: list[Deploy], deploy_id: str | None, at: float = math.inf) -> Deploy | None:
    """Return the deploy that had this id at time `at`, or else the oldest one with the id."""
    with_id = [deploy for deploy in deploys if deploy.id == deploy_id]
    return next((deploy for deploy in with_id if deploy.started_at <= at), with_id[-1] if with_id else None)


def times_in(store: Store, selection: Selection) -> list[tuple[float, str]]:
    """Return the time and id of each deploy that began in the selected range, oldest first."""
    query = f"SELECT at, key FROM {events.DEPLOYS} WHERE at >= :since AND at < :until ORDER BY at"
    return store.query(query, since=selection.since, until=selection.until)
