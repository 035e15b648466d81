"""Changing a running manager's settings: all of a change, or none of it."""

from __future__ import annotations

import threading
from collections.abc import Mapping

from ..config import device_checks
from ..config.settings import CHANGED
from ..devices import cuda
from ..errors import SettingsError
from .engine import Engine

_updating = threading.Lock()


def apply(engine: Engine, changes: Mapping[str, object]) -> None:
    """A call that has begun keeps its limits."""
    with _updating:
        old, new = engine.settings, engine.settings._with(changes, CHANGED)
        for name in changes:
            if not new._is_live(name):
                raise SettingsError(f"{name} is read only at the start. Set it in the file or a variable.")
        readings = engine.readings()
        # What was amiss before must not stand in the way of a change to something else.
        known = set(device_checks.find_problems(old, readings, engine.on_zerogpu))
        if found := [
            m for m in device_checks.find_problems(new, readings, engine.on_zerogpu) if m not in known
        ]:
            raise SettingsError(
                " ".join(f"{found_problem.problem} {found_problem.cure}" for found_problem in found)
            )
        for member in engine.registry.members():
            member.check(new)

        engine.settings = new
        engine.configure(engine.dispatcher, readings)
        if new.max_memory_gb != old.max_memory_gb and not new.disable:
            cuda.set_budget(new._budget_mb())
        for member in engine.registry.members():
            member.adopt_settings()
    if "functions" in changes:
        engine.registry.warn_about_unknown_functions(new)
