"""Names the places that a setting can come from, reads `GPU_DASH_<NAME>` variables, and parses TOML."""

from __future__ import annotations

import difflib
import json
import logging
import os
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..errors import SettingsError
from . import toml_limits

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FILE_NAME = "gpu_dash.toml"
PREFIX = "GPU_DASH_"
CHANGES_BLOCK = f"[[changes]] in {FILE_NAME}"
ARGUMENT = "an argument"
CHANGED = "changed while running"
DEFAULT = "default"
"""The source of a setting that is not set. As the value of a live setting, it restores the default."""
_MAX_REPAIRED_LINES = 200
_MAX_REPARSED_CHARACTERS = 3_000_000
"""Each repair parses the text again, so a long text gets fewer of them."""
_UNQUOTED_LINE = re.compile(r"""([\w.\-"'\s]+=)\s*([^\s"'\[{#=](?:[^"'#=]*[^\s"'#=])?)?\s*((?<=\s)#.*)?""")
"""Matches a line whose value is missing, or is text without quotes, such as `4GB` or `yes`."""

_log = logging.getLogger("gpu_dash")


class RawValue(NamedTuple):
    """A setting's value before it is parsed, and where it came from."""

    value: object
    where: str
    """How an error message refers to the setting, such as "max_wait_s in /app/gpu_dash.toml"."""
    source: str
    """The source that the Stats tab shows, such as the name of the file or of the variable."""
    limits_from_blocks: frozenset[tuple[str, str]] = frozenset()
    """For `functions`: the function and the key of each limit that a `[[changes]]` block set."""


def is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def is_reset(value: object) -> bool:
    """Return whether a value of a live setting, or of a function's limit, asks for the default."""
    return is_empty(value) or (isinstance(value, str) and value.strip().lower() == DEFAULT)


def is_variable(source: str) -> bool:
    return source.upper().startswith(PREFIX)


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
        if key not in names:  # It is no error, because other software may use this variable.
            _log.warning("%s", unknown_setting_message(key, variable, names))
        elif not is_empty(value):
            found[key] = RawValue(value, variable, variable)
    return found


def parse(text: str, place: str) -> dict[str, Any]:
    """Parse TOML, but also accept simple text values without quotes. `place` names the source in errors."""
    lines, repaired = text.splitlines(), set[int]()
    toml_limits.check_text("\n".join(lines), place)
    max_repairs = min(_MAX_REPAIRED_LINES, _MAX_REPARSED_CHARACTERS // (len(text) + 1))
    while True:
        try:
            table: dict[str, Any] = tomllib.loads("\n".join(lines) + "\n")
            toml_limits.check_table(table, place)
            return table
        except RecursionError:
            raise toml_limits.too_deep(place) from None
        except tomllib.TOMLDecodeError as error:
            number = int(found[1]) - 1 if (found := re.search(r"line (\d+)", str(error))) else len(lines)
            line = lines[number] if number < len(lines) else ""
            bare = _UNQUOTED_LINE.fullmatch(line[:1000])
            if not bare or number in repaired or len(repaired) >= max_repairs:
                raise _not_toml(error, line, place) from None
            lines[number] = f"{bare[1]} {json.dumps(bare[2] or '', ensure_ascii=False)}" + line[1000:]
            repaired.add(number)
        except SettingsError:
            raise
        except ValueError:  # Python refuses to convert an integer of thousands of digits.
            raise toml_limits.long_number(place) from None


def _not_toml(error: Exception, line: str, place: str) -> SettingsError:
    """Return the error for a bad line. It shows only the key, as the rest of the line may be a secret."""
    where = f"{key[1]} in {place}" if (key := re.match(r"\s*([\w-]{1,100})", line)) else place
    hint = "Write key = value, once for each key. Text inside { }, or with # or =, needs quotes."
    return SettingsError(f"{where} is not valid TOML: {error}. {hint}")
