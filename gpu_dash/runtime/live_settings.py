"""Changes a running manager's settings. Either the whole change is applied, or none of it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping

from ..config import device_checks, per_function
from ..config.sources import CHANGED
from ..core.text import clip
from ..devices import cuda_meter
from ..errors import SettingsError
from .engine import Engine

_updating = threading.RLock()


def apply(engine: Engine, changes: Mapping[str, object]) -> None:
    """Validate the changes, then apply them. Calls that have already begun keep their limits."""
    with _readable_errors():
        _apply(engine, changes)


def apply_edits(engine: Engine, edits: object) -> None:
    """Apply the changes that a maintainer's page sent as JSON, or raise SettingsError and apply none.

    The edits look like `{"max_wait_s": "2m", "functions": {"render": {"time_limit": "30"}}}`, and "" restores
    a default. A function's limits are merged into those in force. If they replaced them, a stale page could
    undo someone else's change.
    """
    with _readable_errors(), _updating:
        if not isinstance(edits, dict):
            raise SettingsError("A change must be an object of settings.")
        changes = {name: value for name, value in edits.items() if name != "functions"}
        _require_plain_values(changes)
        if "functions" in edits:
            changes["functions"] = _merge_limits(engine, edits["functions"])
        _apply(engine, changes)


@contextlib.contextmanager
def _readable_errors() -> Iterator[None]:
    """Make a SettingsError's message short and valid UTF-8, whatever name or value it quotes."""
    try:
        yield
    except SettingsError as error:
        raise SettingsError(clip(str(error))) from None


def _require_plain_values(values: Mapping[str, object]) -> None:
    for name, value in values.items():
        if not isinstance(value, str | int | float | None):
            raise SettingsError(f"{name} must be text or a number.")


def _merge_limits(engine: Engine, table: object) -> per_function.Overrides:
    """Return the `functions` setting in force, with the limits in `table` changed."""
    if not isinstance(table, dict) or not all(isinstance(limits, dict) for limits in table.values()):
        raise SettingsError("functions must have an object of limits for each function.")
    for limits in table.values():
        _require_plain_values(limits)
    merged, decorated = engine.settings.functions, engine.registry.specs
    for (name, key), limit in per_function.read_edits(table, "functions").items():
        listed_as = per_function.matching_name(merged, name)
        if listed_as != name and name in decorated and listed_as in decorated:
            # These are two functions whose names differ only in case. The other keeps its limits.
            merged, listed_as = merged | {name: merged[listed_as]}, name
        merged = per_function.merge(merged, {(listed_as, key): limit})
    return merged


def _apply(engine: Engine, changes: Mapping[str, object]) -> None:
    with _updating:
        old, new = engine.settings, engine.settings._with(changes, CHANGED)
        for name in changes:
            if not new._is_live(name):
                raise SettingsError(f"{name} is read only at the start. Set it in the file or a variable.")
        readings = engine.readings()
        # Only new problems count: an existing problem must not block an unrelated change.
        known = set(device_checks.find_problems(old, readings, engine.on_zerogpu))
        problems = device_checks.find_problems(new, readings, engine.on_zerogpu)
        if found := [each for each in problems if each not in known]:
            raise SettingsError(" ".join(f"{each.problem} {each.cure}" for each in found))
        for function in engine.registry.functions():
            function.check(new)

        old_plans = engine.registry.plans() if engine.on_zerogpu else {}
        engine.settings = new
        engine.configure(engine.dispatcher, readings)
        if new.max_memory_gb != old.max_memory_gb and not new.disable:
            cuda_meter.set_budget(new._budget_mb())
        for function in engine.registry.functions():
            function.adopt_settings()
        for name, plan in (old_plans and engine.registry.plans()).items():
            if plan != old_plans.get(name):
                engine.ended_calls.forget_lockouts(name)
    if "functions" in changes:
        engine.registry.warn_about_unknown_functions(new)
