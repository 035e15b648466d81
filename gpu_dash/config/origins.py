"""Says where each limit of a function was set, for the Settings page and for the messages of failures."""

from __future__ import annotations

from . import per_function, sources
from .options import Options
from .settings import Settings

DECORATOR = "the decorator"


def override_source(settings: Settings, function: str, key: str) -> str | None:
    """Return the place that overrides this option of a function's decorator, or `None` if none does."""
    listed_as = per_function.matching_name(settings.functions, function)
    return settings._limit_sources[listed_as, key] if key in settings.functions.get(listed_as, ()) else None


def place_of_limits(source: str) -> str:
    """Return where to edit a function's limits that came from `source`, as it reads after "in"."""
    place = "on the Settings page" if source == sources.CHANGED else f"in {_place(source)}"
    return f"this function's limits {place}"


def setting_advice(settings: Settings, name: str) -> str:
    """Return the sentence that says where to raise a setting."""
    source, variable = settings._sources[name], sources.PREFIX + name.upper()
    if source == sources.DEFAULT or sources.is_variable(source):
        return f"Raise it with {variable}."
    if source == sources.ARGUMENT:
        return f"Raise it with {name} in {_place(source)}, which overrides {variable}."
    return _advice(name, source)


def _advice(what: str, source: str) -> str:
    if source == sources.CHANGED:
        return (
            f"Raise it with {what}, which was changed while the app ran, on the Settings page or by "
            "update_settings(…)."
        )
    return f"Raise it with {what} in {_place(source)}."


def _place(source: str) -> str:
    return "Settings(…)" if source == sources.ARGUMENT else source


class Origins:
    """The places that set one function's limits. `given` has the options of its decorator."""

    def __init__(self, name: str, given: Options, settings: Settings) -> None:
        self._name, self._given, self._settings = name, given, settings
        self._options = given.with_overrides(settings, name)

    def source(self, key: str) -> str | None:
        """Return the place that set an option, or `None` if neither the settings nor the decorator did."""
        on_decorator = None if getattr(self._given, key) is None else DECORATOR
        return override_source(self._settings, self._name, key) or on_decorator

    def time_source(self) -> str:
        if (source := self.source("time_limit")) is not None:
            return source
        if self._is_twice_duration(self._options.fixed_s):
            return f"twice duration ({self.source('duration')})"
        setting = self._priority_setting("time_limit_s")
        return (
            f"{setting}, or twice duration if that is more" if callable(self._options.duration) else setting
        )

    def memory_source(self) -> str:
        has_limit = self._options.limit_mb(self._settings) is not None
        return self.source("memory_mb") or (self._priority_setting("memory_mb") if has_limit else "no limit")

    def time_advice(self, duration_s: int | None) -> str:
        """Return how to raise the time limit of a call that has this `duration`."""
        if self.source("time_limit") is not None:
            return self._option_advice("time_limit")
        if self._is_twice_duration(duration_s):
            return (
                f"The limit is twice the duration, as no time_limit is set. {self._option_advice('duration')}"
            )
        priority = self._options.priority
        advice = setting_advice(self._settings, f"{priority}_time_limit_s")
        return f"That is the limit of {priority} priority. {advice} Or give the function its own time_limit."

    def memory_advice(self) -> str:
        priority = self._options.priority
        ceiling_mb, own_mb = self._settings._memory_ceiling(priority), self._options.memory_mb
        if ceiling_mb is None or (own_mb is not None and own_mb < ceiling_mb):
            return self._option_advice("memory_mb")
        advice = setting_advice(self._settings, f"{priority}_memory_mb")
        ceiling = f"the ceiling of {priority} priority. {advice}"
        if own_mb is None:
            return f"That is {ceiling}"
        return f"{self._option_advice('memory_mb')} It is also {ceiling}"

    def duration_advice(self) -> str:
        if self.source("duration") in (None, DECORATOR):
            return "Raise it with duration=…."
        return self._option_advice("duration")

    def _is_twice_duration(self, duration_s: int | None) -> bool:
        return 2 * (duration_s or 0) > self._settings._time_limit(self._options.priority)

    def _priority_setting(self, suffix: str) -> str:
        name = f"{self._options.priority}_{suffix}"
        return f"{name} ({self._settings._sources[name]})"

    def _option_advice(self, key: str) -> str:
        if (source := self.source(key)) is None or source == DECORATOR:
            return f"Raise it with {key}=… on the decorator."
        return _advice(f"this function's {key}", source)
