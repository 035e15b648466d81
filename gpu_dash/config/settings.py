"""The Settings class. Arguments override `GPU_DASH_<FIELD>` variables, which override `gpu_dash.toml`."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ..core.call_state import Tuning
from ..core.records import Priority
from ..errors import SettingsError
from . import parsers, per_function, settings_file, sources
from .sources import CHANGED, RawValue

DEFAULT_SLOTS = 3
"""How many calls or jobs may run at once on a device when `max_concurrent` is not set."""
ALERTS = ("degraded", "new_failure", "regression", "turned_away")
"""The alerts that are sent only if the setting `alerts` names them."""
_DTYPES = {
    "bf16": "bfloat16",
    "bfloat16": "bfloat16",
    "fp16": "float16",
    "float16": "float16",
    "half": "float16",
}


def _parse_folder(value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("must be the path of a folder")
    text = os.fsdecode(value).strip()
    if any(letter < " " for letter in text):
        raise ValueError("must be the path of a folder, in single quotes if it has backslashes")
    return Path(os.path.abspath(os.path.expanduser(text)))


def _parse_secret(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("must be text, in quotes")
    return value.strip()


def _parse_url(value: object) -> str:
    address = _parse_secret(value)
    with contextlib.suppress(ValueError):
        parts = urlsplit(address)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and " " not in address:
            return address
    raise ValueError("must be a URL that begins with https:// or http://")


def _parse_precision(value: object) -> bool | str:
    with contextlib.suppress(ValueError):
        return _DTYPES.get(str(value).strip().lower()) or parsers.switch(value)
    raise ValueError("must be true, false, bfloat16 or float16")


def _parse_inputs_choice(value: object) -> str:
    if (word := str(value).strip().lower()) in ("none", "sizes", "failed"):
        return word
    with contextlib.suppress(ValueError):
        if not parsers.switch(value):  # People also write "off" and false.
            return "none"
    raise ValueError("must be none, sizes or failed")


def _parse_alerts(value: object) -> tuple[str, ...]:
    """Parse a list of alerts, or text with commas between them. "failing" and "recovered" are always sent."""
    text = ",".join(map(str, value)) if isinstance(value, list | tuple | set) else str(value)
    text = re.sub(r"(new|turned)[ -]", r"\1_", text.lower())
    names = set(re.findall(r"[^\s,;\[\]\"']+", text)) - {"failing", "recovered", "none"}
    with contextlib.suppress(ValueError):
        return ALERTS if "all" in names or parsers.switch(text) else ()
    if not names <= set(ALERTS):
        raise ValueError(f"must be all, none, or some of {', '.join(ALERTS)}")
    return tuple(name for name in ALERTS if name in names)


def _default_homes_folder() -> Path:
    """Return the folder that holds every app's default `home` (its folder for local state)."""
    return _parse_folder(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "gpu_dash"


def _default_home() -> Path:
    """Return the default `home` folder.

    Each working directory has a separate folder, so that two apps do not share a history.
    """
    app = Path.cwd()
    return _default_homes_folder() / f"{app.name}-{hashlib.sha256(bytes(app)).hexdigest()[:8]}"


def _setting(default: object, read: Callable[..., object], *, live: bool = True, secret: bool = False) -> Any:
    """Declare a field of Settings.

    A `live` setting can be changed while the app runs. A `secret` value is left out of reprs and messages.
    """
    return field(
        repr=not secret, hash=default is not dict, metadata={"default": default, "read": read, "live": live}
    )


@dataclass(frozen=True, init=False)
class Settings:
    """The settings of a `GPUResourceManager`.

    A field that is not given comes from the environment, then from `gpu_dash.toml`, then from its default.

        manager = GPUResourceManager(settings=Settings(max_wait_s=10))
    """

    home: Path = _setting(_default_home, _parse_folder, live=False)
    archive_dir: Path | None = _setting(None, _parse_folder, live=False)
    token: str | None = _setting(None, _parse_secret, live=False, secret=True)
    max_concurrent: int | None = _setting(None, parsers.count)
    max_wait_s: float = _setting(60, partial(parsers.seconds, zero=True))
    max_waiting: int = _setting(24, partial(parsers.count, minimum=0))
    high_time_limit_s: float = _setting(180, parsers.seconds)
    normal_time_limit_s: float = _setting(120, parsers.seconds)
    low_time_limit_s: float = _setting(60, parsers.seconds)
    high_memory_mb: float | None = _setting(None, parsers.megabytes)
    normal_memory_mb: float | None = _setting(None, parsers.megabytes)
    low_memory_mb: float | None = _setting(None, parsers.megabytes)
    stop_on_disconnect: bool = _setting(False, parsers.switch)
    disable: bool = _setting(False, parsers.switch, live=False)
    retention_days: int = _setting(90, parsers.count, live=False)
    max_history_mb: float = _setting(512, parsers.megabytes, live=False)
    store_error_text: bool = _setting(False, parsers.switch, live=False)
    store_inputs: str = _setting("sizes", _parse_inputs_choice)
    profile: bool = _setting(True, parsers.switch)
    count_visitors: bool = _setting(True, parsers.switch)
    webhook_url: str | None = _setting(None, _parse_url, live=False, secret=True)
    alerts: tuple[str, ...] = _setting((), _parse_alerts)
    price_per_hour: float | None = _setting(None, parsers.price)
    device_id: int | None = _setting(None, partial(parsers.count, minimum=0))
    max_memory_gb: float | None = _setting(None, parsers.gigabytes)
    mixed_precision: bool | str = _setting(False, _parse_precision)
    tensor_cores: bool | None = _setting(None, parsers.switch)
    memory_optimization: bool = _setting(False, parsers.switch)
    batch_size_factor: float = _setting(1, parsers.factor)
    cuda_graphs: bool = _setting(False, parsers.switch)
    claim_freeze_s: float = _setting(300, partial(parsers.finite_seconds, zero=True), live=False)
    functions: per_function.Overrides = _setting(dict, per_function.read)

    def __init__(self, **given: object) -> None:
        arguments, names = _raw_values(given, sources.ARGUMENT), field_names()
        path = settings_file.find()
        in_file = (
            {} if path is None else settings_file.read_values(settings_file.read_text(path), path, names)
        )
        found = in_file | sources.from_environment(names) | arguments
        self._file: Path | None
        self._sources: dict[str, str]
        """Where each setting came from."""
        self._sources_at_start: dict[str, str]
        """Where each setting came from before any change while running, and so will after a restart."""
        self._limit_sources: dict[tuple[str, str], str]
        """Where each limit in `functions` came from, by function and key. Removed limits stay listed."""
        vars(self).update(_file=path, _sources={}, _sources_at_start={}, _limit_sources={})
        for name in names:
            self._set_field(name, found.get(name, RawValue(None, "", "")))

    def _set_field(self, name: str, raw: RawValue) -> None:
        """Parse and set one field, and record where its value came from."""
        value = parse_value(name, raw)
        if raw.source != CHANGED:
            source = sources.DEFAULT if sources.is_empty(raw.value) else raw.source
            self._sources[name] = self._sources_at_start[name] = source
        elif value != getattr(self, name):
            self._sources[name] = CHANGED
        if name == "functions":
            for limit in per_function.differences(vars(self).get(name, {}), value):
                is_from_block = limit in raw.limits_from_blocks
                self._limit_sources[limit] = sources.CHANGES_BLOCK if is_from_block else raw.source
        object.__setattr__(self, name, value)

    def _with(self, changes: Mapping[str, object], source: str) -> Settings:
        """Return a copy with these changes, and record `source` as where they came from."""
        changed = copy.copy(self)
        for record in ("_sources", "_sources_at_start", "_limit_sources"):
            vars(changed)[record] = dict(getattr(self, record))
        for name, raw in _raw_values(changes, source).items():
            changed._set_field(name, raw)
        return changed

    def _is_live(self, name: str) -> bool:
        """Return whether the setting can be changed while the app runs."""
        return bool(self.__dataclass_fields__[name].metadata["live"])

    def _claims_home(self) -> Path:
        """Return the folder under which processes write their claims on GPU memory.

        All apps on a machine use the same GPUs, so they must see each other's claims. Apps with a default
        `home` therefore share one claims folder.
        """
        return self.home.parent if self.home.parent == _default_homes_folder() else self.home

    def _budget_mb(self) -> float | None:
        """Return `max_memory_gb` in MB."""
        return self.max_memory_gb and 1024 * self.max_memory_gb

    def _tuning(self, on_zerogpu: bool) -> Tuning | None:
        """Return the settings that apply where a call runs, or `None` if all are at their defaults."""
        frees_cache, graphs = self.memory_optimization and not on_zerogpu, self.cuda_graphs and not on_zerogpu
        budget_mb = None if self.disable else self._budget_mb()
        tuning = Tuning(
            budget_mb,
            self.mixed_precision,
            self.tensor_cores,
            frees_cache,
            self.batch_size_factor,
            graphs,
            self.profile,
        )
        return None if tuning == Tuning() else tuning

    def _time_limit(self, priority: Priority) -> float:
        limit: float = getattr(self, f"{priority}_time_limit_s")
        return limit

    def _memory_ceiling(self, priority: Priority) -> float | None:
        ceiling: float | None = getattr(self, f"{priority}_memory_mb")
        return ceiling

    def _retention_s(self) -> float:
        return 86_400 * self.retention_days

    def _max_history_bytes(self) -> float:
        return self.max_history_mb * 2**20


def field_names() -> list[str]:
    return [setting.name for setting in fields(Settings)]


def parse_value(name: str, raw: RawValue) -> Any:
    """Return the value of a setting. An empty value means the default."""
    setting = Settings.__dataclass_fields__[name]
    default, read = setting.metadata["default"], setting.metadata["read"]
    # A folder or a token may really be named "default", so only a live setting is reset by that word.
    if sources.is_reset(raw.value) if setting.metadata["live"] else sources.is_empty(raw.value):
        return default() if callable(default) else default
    if name == "functions":
        return read(raw.value, raw.where)
    try:
        return read(raw.value)
    except ValueError as error:
        shown = f", not {raw.value!r}" if setting.repr else ""
        raise SettingsError(f"{raw.where} {error}{shown}.") from None


def _raw_values(given: Mapping[str, object], source: str) -> dict[str, RawValue]:
    """Wrap each given value with its source. An unknown name raises SettingsError."""
    for key in given:
        if key not in field_names():
            raise SettingsError(sources.unknown_setting_message(key, key, field_names()))
    return {key: RawValue(value, key, source) for key, value in given.items()}
