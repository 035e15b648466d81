"""Finds and reads `gpu_dash.toml`.

A key may be set once. To set it again, as lines pasted at the end of the file have to, put it in a
`[[changes]]` block. Each block overrides everything outside the blocks, and the blocks before it.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..errors import SettingsError
from . import per_function, small_files, sources
from .sources import CHANGES_BLOCK, FILE_NAME, RawValue

_MAX_FILE_BYTES = 2**20


def find() -> Path | None:
    """Return the path of `gpu_dash.toml` in the working directory, or else in the main script's folder."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    folders = [Path.cwd(), *([Path(script).parent] if script else [])]
    return next((folder / FILE_NAME for folder in folders if os.path.exists(folder / FILE_NAME)), None)


def read_text(path: Path) -> str:
    try:
        data = small_files.read_bytes(path, _MAX_FILE_BYTES)
        return data.decode(small_files.encoding_of(data))
    except small_files.TooLarge:
        raise SettingsError(f"{path} is over 1 MB, too large for a settings file.") from None
    except OSError as error:
        raise SettingsError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise SettingsError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_values(text: str, path: Path, names: Sequence[str]) -> dict[str, RawValue]:
    """Return the raw value of each setting in the file's text. `names` are the known settings."""
    table = sources.parse(text, str(path))
    blocks = table.pop("changes", [])
    if not isinstance(blocks, list) or not all(isinstance(block, dict) for block in blocks):
        raise SettingsError(f"changes in {path} must be a block that begins with [[changes]].")
    found = _read_table(table, str(path), FILE_NAME, names)
    for block in blocks:
        changes = _read_table(block, f"[[changes]] in {path}", CHANGES_BLOCK, names)
        if "functions" in changes and not sources.is_reset(changes["functions"].value):
            changes["functions"] = _merge_functions(found.get("functions"), changes["functions"])
        found |= changes
    return found


def _read_table(
    table: Mapping[str, object], place: str, source: str, names: Sequence[str]
) -> dict[str, RawValue]:
    found = {}
    for raw_key, value in table.items():
        key = sources.normalize_key(raw_key)
        if key not in names:
            raise SettingsError(sources.unknown_setting_message(key, f"{raw_key} in {place}", names))
        if key in found:
            raise SettingsError(f"{key} is set twice in {place}.")
        found[key] = RawValue(value, f"{raw_key} in {place}", source)
    return found


def _merge_functions(earlier: RawValue | None, block: RawValue) -> RawValue:
    """Return the `functions` setting after a block, which changes only the limits that it names."""
    if earlier is None or sources.is_reset(earlier.value):
        earlier = RawValue({}, block.where, FILE_NAME)
    merged = per_function.read(earlier.value, earlier.where)
    edits = per_function.read_edits(block.value, block.where)
    return RawValue(
        per_function.merge(merged, edits), block.where, FILE_NAME, earlier.limits_from_blocks.union(edits)
    )
