"""Settings, from arguments, `GPU_DASH_<FIELD>` variables and `gpu_dash.toml`, in that order."""

from __future__ import annotations

import codecs
import contextlib
import difflib
import hashlib
import logging
import os
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from . import quantities
from .errors import SettingsError
from .records import Priority

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FILE_NAME = "gpu_dash.toml"
PREFIX = "GPU_DASH_"
_MAX_FILE_BYTES = 2**20

log = logging.getLogger("gpu_dash")

_Found = dict[str, tuple[object, str]]
"""By field: the value as it was written, and the words that say where."""


def _folder(value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("must be the path of a folder")
    return Path(os.path.abspath(os.path.expanduser(value)))


def _secret(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("must be text, in quotes")
    return value.strip()


def _web_address(value: object) -> str:
    address = _secret(value)
    with contextlib.suppress(ValueError):
        parts = urlsplit(address)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and " " not in address:
            return address
    raise ValueError("must be a URL that begins with https:// or http://")


def _default_home() -> Path:
    """One folder for each working directory, so that two apps keep two histories."""
    app = Path.cwd()
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return _folder(state) / "gpu_dash" / f"{app.name}-{hashlib.sha256(bytes(app)).hexdigest()[:8]}"


def _setting(default: object, read: Callable[[object], object], *, secret: bool = False) -> Any:
    return field(repr=not secret, metadata={"default": default, "read": read})


@dataclass(frozen=True, init=False)
class Settings:
    """A field that is not given comes from the environment, then the settings file, then its default.

    manager = GPUResourceManager(settings=Settings(max_wait_s=10))
    """

    home: Path = _setting(_default_home, _folder)
    archive_dir: Path | None = _setting(None, _folder)
    token: str | None = _setting(None, _secret, secret=True)
    max_concurrent: int | None = _setting(None, quantities.count)
    max_wait_s: float = _setting(60, partial(quantities.seconds, zero=True))
    max_waiting: int = _setting(24, partial(quantities.count, least=0))
    high_time_limit_s: float = _setting(180, quantities.seconds)
    normal_time_limit_s: float = _setting(120, quantities.seconds)
    low_time_limit_s: float = _setting(60, quantities.seconds)
    high_memory_mb: float | None = _setting(None, quantities.megabytes)
    normal_memory_mb: float | None = _setting(None, quantities.megabytes)
    low_memory_mb: float | None = _setting(None, quantities.megabytes)
    stop_on_disconnect: bool = _setting(False, quantities.switch)
    disable: bool = _setting(False, quantities.switch)
    retention_days: int = _setting(90, quantities.count)
    max_history_mb: float = _setting(512, quantities.megabytes)
    store_error_text: bool = _setting(False, quantities.switch)
    webhook_url: str | None = _setting(None, _web_address, secret=True)

    def __init__(self, **given: object) -> None:
        for key in given:
            if key not in _names():
                raise SettingsError(_unknown(key, key))
        found = _from_file() | _from_environment() | {key: (value, key) for key, value in given.items()}
        for setting in fields(self):
            value, where = found.get(setting.name, (None, ""))
            if _is_empty(value):
                default = setting.metadata["default"]
                value = default() if callable(default) else default
            else:
                try:
                    value = setting.metadata["read"](value)
                except ValueError as error:
                    shown = f", not {value!r}" if setting.repr else ""
                    raise SettingsError(f"{where} {error}{shown}.") from None
            object.__setattr__(self, setting.name, value)

    def _time_limit(self, priority: Priority) -> float:
        limit: float = getattr(self, f"{priority}_time_limit_s")
        return limit

    def _memory_ceiling(self, priority: Priority) -> float | None:
        ceiling: float | None = getattr(self, f"{priority}_memory_mb")
        return ceiling

    def _oldest_kept(self) -> float:
        return time.time() - 86_400 * self.retention_days

    def _most_bytes(self) -> float:
        return self.max_history_mb * 2**20


def _names() -> list[str]:
    return [setting.name for setting in fields(Settings)]


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _unknown(key: str, where: str) -> str:
    near = difflib.get_close_matches(key, _names(), n=1)
    hint = f"Did you mean {near[0]}?" if near else f"The settings are {', '.join(_names())}."
    return f"{where} is not a setting. {hint}"


def _from_environment() -> _Found:
    found: _Found = {}
    for variable, text in os.environ.items():
        if not variable.upper().startswith(PREFIX):
            continue
        key, value = variable[len(PREFIX) :].lower(), text.strip()
        if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
            value = value[1:-1]
        if key not in _names():
            log.warning(_unknown(key, variable))  # Other software may own the variable.
        elif not _is_empty(value):
            found[key] = value, variable
    return found


def _from_file() -> _Found:
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    folders = [Path.cwd(), *([Path(script).parent] if script else [])]
    path = next((folder / FILE_NAME for folder in folders if os.path.exists(folder / FILE_NAME)), None)
    if path is None:
        return {}
    found: _Found = {}
    for written, value in _parse(path).items():
        key = written.strip().lower().replace("-", "_")
        if key not in _names():
            raise SettingsError(_unknown(key, f"{written} in {path}"))
        if key in found:
            raise SettingsError(f"{key} is set twice in {path}.")
        found[key] = value, f"{written} in {path}"
    return found


def _parse(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise SettingsError(f"{path} is over 1 MB, too large for a settings file.")
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        lines = data.decode("utf-16" if utf16 else "utf-8-sig").splitlines()
    except OSError as error:
        raise SettingsError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise SettingsError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    try:
        table: dict[str, Any] = tomllib.loads("\n".join(lines) + "\n")
    except tomllib.TOMLDecodeError as error:
        # Only the key is quoted, as the line may hold the token.
        place = re.search(r"line (\d+)", str(error))
        key = place and re.match(r"\s*([\w-]+)", lines[int(place[1]) - 1])
        where = f"{key[1]} in {path}" if key else path
        hint = 'Write key = value, with quotes around text and units, as in "4GB".'
        raise SettingsError(f"{where} is not valid TOML: {error}. {hint}") from None
    return table
