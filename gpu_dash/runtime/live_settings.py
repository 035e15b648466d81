"""Changes a running manager's settings. Either the whole change is applied, or none of it."""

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
    """Validate the changes, then apply them. Calls that have already begun keep their limits."""
    with _updating:
        old, new = engine.settings, engine.settings._with(changes, CHANGED)
        for name in changes:
            if not new._is_live(name):
                raise SettingsError(f"{name} is read only at the start. Set it in the file or a variable.")
        readings = engine.readings()
        # Only new problems count: an existing problem must not block an unrelated change.
        known = set(device_checks.find_problems(old, readings, engine.on_zerogpu))
        if found := [
            problem
            for problem in device_checks.find_problems(new, readings, engine.on_zerogpu)
            if problem not in known
        ]:
            raise SettingsError(
                " ".join(f"{found_problem.problem} {found_problem.cure}" for found_problem in found)
            )
        for function in engine.registry.functions():
            function.check(new)

        engine.settings = new
        engine.configure(engine.dispatcher, readings)
        if new.max_memory_gb != old.max_memory_gb and not new.disable:
            cuda.set_budget(new._budget_mb())
        for function in engine.registry.functions():
            function.adopt_settings()
    if "functions" in changes:
        engine.registry.warn_about_unknown_functions(new)
