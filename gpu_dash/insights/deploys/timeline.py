"""Reads the app's runs from the store, and groups them into deploys."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from ...history import Store
from ...history.events import table as events
from . import changes, fingerprint
from .fingerprint import Facts


class Mention(NamedTuple):
    """What is needed to name a deploy and link to it. It stays usable after the store is closed."""

    id: str
    key: str
    summary: str
    is_first: bool
    """Whether it is the first deploy on record, so that nothing is known of what it changed."""


@dataclass
class Deploy:
    """Consecutive runs with one fingerprint. Going back to an earlier fingerprint is a deploy with its id."""

    store: Store = field(repr=False)
    ids: list[str]
    """It has several if its starts had loaded fewer or more of its models when the fingerprint was taken."""
    started_at: float
    starts: int
    """How many times the app started. Restarts and replicas both count."""
    previous: Deploy | None = field(repr=False)
    is_rollback: bool
    replaced_at: float = math.inf
    returned_at: float = math.inf
    """When the next deploy with this id began. Until then, a call with the id is this deploy's."""

    @property
    def id(self) -> str:
        return self.ids[0]

    @property
    def key(self) -> str:
        """Tells this deploy from others with its id, in a link."""
        return f"{self.id}-{math.ceil(self.started_at)}"

    @cached_property
    def facts(self) -> Facts:
        return _facts(self.store, self.ids)

    def changes_since(self, earlier: Deploy) -> list[changes.Change]:
        return changes.between(earlier.facts, self.facts) if earlier.facts and self.facts else []

    @cached_property
    def changes(self) -> list[changes.Change]:
        return [] if self.previous is None else self.changes_since(self.previous)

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
    for run in events.select(store, events.RUN):
        deploy = previous = deploys[-1] if deploys else None
        if deploy is None or not _is_restart(deploy, run.key):
            deploys.append(deploy := Deploy(store, [], run.at, 0, previous, run.key in last_with_id))
            if previous is not None:
                previous.replaced_at = run.at
        deploy.starts += 1
        if run.key not in deploy.ids:
            deploy.ids.append(run.key)
            if (earlier := last_with_id.get(run.key)) is not None:
                earlier.returned_at = min(earlier.returned_at, run.at)
            last_with_id[run.key] = deploy
    return deploys[::-1]


def _is_restart(deploy: Deploy, run_id: str) -> bool:
    if run_id in deploy.ids:
        return True
    if not fingerprint.differ_only_in_models(deploy.id, run_id):
        return False
    known, own = _facts(deploy.store, deploy.ids), _facts(deploy.store, [run_id])
    return bool(known and own) and fingerprint.may_have_same_models(known, own)


def _facts(store: Store, ids: list[str]) -> Facts:
    stored = (each for own in ids for each in events.select(store, events.FINGERPRINT, own))
    return {name: str(value) for each in stored for name, value in each.fields().items()}


def find(deploys: list[Deploy], deploy_id: str | None, at: float = math.inf) -> Deploy | None:
    """Return the deploy that had this id at time `at`, or else the oldest one with the id."""
    with_id = [deploy for deploy in deploys if deploy_id in deploy.ids]
    return next((deploy for deploy in with_id if deploy.started_at <= at), with_id[-1] if with_id else None)
