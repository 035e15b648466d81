"""The decorated functions of one manager, by name. It keeps none of them alive."""

from __future__ import annotations

import logging
import weakref
from typing import Protocol

from ..config import sources
from ..config.settings import Settings
from ..core.call_state import CallSpec, ReservationPlan

_MOST = 200

log = logging.getLogger("gpu_dash")


class RegisteredFunction(Protocol):
    def plan(self) -> ReservationPlan: ...

    def check(self, settings: Settings) -> None:
        """Raise SettingsError if the function could not have been decorated under these."""

    def adopt_settings(self) -> None: ...


class FunctionRegistry:
    def __init__(self) -> None:
        self.specs: dict[str, CallSpec] = {}
        self._members: dict[str, weakref.ref[RegisteredFunction]] = {}
        self._all: weakref.WeakValueDictionary[int, RegisteredFunction] = weakref.WeakValueDictionary()
        """Several may have one name."""

    def add(self, spec: CallSpec, member: RegisteredFunction) -> None:
        self._all[id(member)] = member
        if len(self.specs) < _MOST or spec.name in self.specs:
            self.specs[spec.name], self._members[spec.name] = spec, weakref.ref(member)

    def members(self) -> list[RegisteredFunction]:
        return [member for reference in self._all.valuerefs() if (member := reference()) is not None]

    def plans(self) -> dict[str, ReservationPlan | None]:
        """`None` for a function that was decorated for one request, and is gone."""
        members = {name: reference() for name, reference in self._members.copy().items()}
        return {name: None if member is None else member.plan() for name, member in members.items()}

    def warn_about_unknown_functions(self, settings: Settings) -> None:
        names = list(self.specs.copy())
        for name in settings.functions:
            if name.lower() not in map(str.lower, names):
                hint = sources.nearest(name, names, "functions") if names else ""
                log.warning(
                    "The settings have limits for %r, but no decorated function has that name. %s", name, hint
                )
