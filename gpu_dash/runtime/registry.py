"""The decorated functions of one manager, by name. It keeps none of them alive."""

from __future__ import annotations

import logging
import weakref
from typing import Protocol

from ..config import sources
from ..config.settings import Settings
from ..core.call_state import Plan, Terms

_MOST = 200

log = logging.getLogger("gpu_dash")


class Member(Protocol):
    def plan(self) -> Plan: ...

    def check(self, settings: Settings) -> None:
        """Raise SettingsError if the function could not have been decorated under these."""

    def adopt_settings(self) -> None: ...


class Roster:
    def __init__(self) -> None:
        self.terms: dict[str, Terms] = {}
        self._members: dict[str, weakref.ref[Member]] = {}
        self._all: weakref.WeakValueDictionary[int, Member] = weakref.WeakValueDictionary()
        """Several may have one name."""

    def add(self, terms: Terms, member: Member) -> None:
        self._all[id(member)] = member
        if len(self.terms) < _MOST or terms.name in self.terms:
            self.terms[terms.name], self._members[terms.name] = terms, weakref.ref(member)

    def members(self) -> list[Member]:
        return [member for reference in self._all.valuerefs() if (member := reference()) is not None]

    def plans(self) -> dict[str, Plan | None]:
        """`None` for a function that was decorated for one request, and is gone."""
        members = {name: reference() for name, reference in self._members.copy().items()}
        return {name: None if member is None else member.plan() for name, member in members.items()}

    def warn_of_strangers(self, settings: Settings) -> None:
        names = list(self.terms.copy())
        for name in settings.functions:
            if name.lower() not in map(str.lower, names):
                hint = sources.nearest(name, names, "functions") if names else ""
                log.warning(
                    "The settings have limits for %r, but no decorated function has that name. %s", name, hint
                )
