"""The registry of one manager's decorated functions. It holds only weak references to them."""

from __future__ import annotations

import logging
import weakref
from typing import Protocol

from ..config import sources
from ..config.options import Options
from ..config.settings import Settings
from ..core.call_state import CallSpec, ReservationPlan

_MAX_NAMES = 200

log = logging.getLogger("gpu_dash")


class RegisteredFunction(Protocol):
    def plan(self) -> ReservationPlan: ...

    def check(self, settings: Settings) -> None:
        """Raise SettingsError if these settings conflict with the options of the function's decorator."""

    def adopt_settings(self) -> None: ...


class FunctionRegistry:
    def __init__(self) -> None:
        self.specs: dict[str, CallSpec] = {}
        self.options: dict[str, Options] = {}
        """The options on each function's decorator, before the settings override them."""
        self._by_name: dict[str, weakref.ref[RegisteredFunction]] = {}
        self._all: weakref.WeakValueDictionary[int, RegisteredFunction] = weakref.WeakValueDictionary()
        """Every function, by `id`, because several functions can have the same name."""

    def add(self, spec: CallSpec, given: Options, function: RegisteredFunction) -> None:
        self._all[id(function)] = function
        if len(self.specs) < _MAX_NAMES or spec.name in self.specs:
            self.options[spec.name] = given.without_callables()
            self.specs[spec.name], self._by_name[spec.name] = spec, weakref.ref(function)

    def functions(self) -> list[RegisteredFunction]:
        return [function for reference in self._all.valuerefs() if (function := reference()) is not None]

    def function_named(self, name: str) -> RegisteredFunction | None:
        reference = self._by_name.get(name)
        return None if reference is None else reference()

    def plans(self) -> dict[str, ReservationPlan | None]:
        """Return each function's `ReservationPlan` (what it requests from ZeroGPU), by function name.

        The plan is `None` if the function has been garbage-collected, as a temporary closure is.
        """
        functions = {name: reference() for name, reference in self._by_name.copy().items()}
        return {name: None if function is None else function.plan() for name, function in functions.items()}

    def warn_about_unknown_functions(self, settings: Settings) -> None:
        names = list(self.specs.copy())
        for name in settings.functions:
            if name.lower() not in map(str.lower, names):
                hint = sources.suggest_name(name, names, "functions") if names else ""
                log.warning(
                    "The settings have limits for %r, but no decorated function has that name. %s", name, hint
                )
