"""Reads the raw values of settings from `gpu_dash.toml` and from `GPU_DASH_<NAME>` variables."""

from __future__ import annotations

import codecs
import difflib
import json
import logging
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import SettingsError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FILE_NAME = "gpu_dash.toml"
PREFIX = "GPU_DASH_"
_MAX_FILE_BYTES = 2**20
_MAX_REPAIRED_LINES = 200
_UNQUOTED_LINE = re.compile(r"""(\s*[\w.\-"' ]+?\s*=)\s*([^\s"'\[{#=][^"'#=]*?)?\s*((?<=\s)#.*)?""")
"""Matches a line whose value is missing, or is text without quotes, such as `4GB` or `yes`."""

log = logging.getLogger("gpu_dash")


class RawValue(NamedTuple):
    """A setting's value before it is parsed, and where it came from."""

    value: object
    where: str
    """How an error message refers to the setting, such as "max_wait_s in /app/gpu_dash.toml"."""
    source: str
    """The source that the Stats tab shows, such as the name of the file or of the variable."""


def is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def normalize_key(raw_key: str) -> str:
    return raw_key.strip().lower().replace("-", "_")


def suggest_name(key: str, known: Sequence[str], what: str) -> str:
    """Return a hint for an unknown key: the closest known name, or else a list of all known names."""
    near = difflib.get_close_matches(key.removeprefix(PREFIX.lower()), known, n=1)
    return f"Did you mean {near[0]}?" if near else f"The {what} are {', '.join(known)}."


def unknown_setting_message(key: str, where: str, names: Sequence[str]) -> str:
    return f"{where} is not a setting. {suggest_name(key, names, 'settings')}"


def from_environment(names: Sequence[str]) -> dict[str, RawValue]:
    found = {}
    for variable, text in os.environ.items():
        if not variable.upper().startswith(PREFIX):
            continue
        key, value = variable[len(PREFIX) :].lower(), text.strip().lstrip("\N{BYTE ORDER MARK}")
        if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
            value = value[1:-1]
        if key not in names:
            log.warning(
                "%s", unknown_setting_message(key, variable, names)
            )  # Only warn: other software may use this variable.
        elif not is_empty(value):
            found[key] = RawValue(value, variable, variable)
    return found


def from_file(names: Sequence[str]) -> dict[str, RawValue]:
    """Read `gpu_dash.toml` from the working directory, or else from the main script's folder."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    folders = [Path.cwd(), *([Path(script).parent] if script else [])]
    path = next((folder / FILE_NAME for folder in folders if os.path.exists(folder / FILE_NAME)), None)
    if path is None:
        return {}
    found = {}
    for raw_key, value in parse(_read_text(path), str(path)).items():
        key = normalize_key(raw_key)
        if key not in names:
            raise SettingsError(unknown_setting_message(key, f"{raw_key} in {path}", names))
        if key in found:
            raise SettingsError(f"{key} is set twice in {path}.")
        found[key] = RawValue(value, f"{raw_key} in {path}", FILE_NAME)
    return found


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise SettingsError(f"{path} is over 1 MB, too large for a settings file.")
        return data.decode(
            "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        )
    except OSError as error:
        raise SettingsError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise SettingsError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def parse(text: str, place: str) -> dict[str, Any]:
    """Parse TOML, but also accept simple text values without quotes. `place` names the source in errors."""
    lines, repaired = text.splitlines(), set[int]()
    while True:
        try:
            table: dict[str, Any] = tomllib.loads("\n".join(lines) + "\n")
            return table
        except RecursionError:
            raise SettingsError(f"{place} is nested too deeply to be settings.") from None
        except tomllib.TOMLDecodeError as error:
            number = int(found[1]) - 1 if (found := re.search(r"line (\d+)", str(error))) else len(lines)
            line = lines[number] if number < len(lines) else ""
            if (
                number not in repaired
                and len(repaired) < _MAX_REPAIRED_LINES
                and (bare := _UNQUOTED_LINE.fullmatch(line[:1000]))
            ):
                lines[number] = f"{bare[1]} {json.dumps(bare[2] or '', ensure_ascii=False)}" + line[1000:]
                repaired.add(number)
                continue
            # The message shows only the key, because the rest of the line may be a secret.
            where = f"{key[1]} in {place}" if (key := re.match(r"\s*([\w-]+)", line)) else place
            hint = "Write key = value, once for each key. Text inside { }, or with # or =, needs quotes."
            raise SettingsError(f"{where} is not valid TOML: {error}. {hint}") from None
