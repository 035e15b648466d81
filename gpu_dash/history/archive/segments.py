"""One file of the archive.

A segment is written once, from start to end, under a name that no other has. It is never changed or
renamed while it is sound. So it needs no lock, and suits a bucket. The same row may be in several.
"""

from __future__ import annotations

import contextlib
import gzip
import io
import json
import math
import os
import re
import typing
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ...core.records import OUTCOMES, Source
from ..rows import KEPT_S, Batch, Level, StoredCall

FORMAT = 1

_NAME = re.compile(r"(\d{1,11})-[0-9a-f]{16}\.v(\d{1,6})\.jsonl\.gz")
_MOST_BYTES = 2**28
_MOST_NUMBER = 2**63
_SOURCES = typing.get_args(Source)


class Damaged(Exception):
    pass


class Newer(Exception):
    pass


class Segment(NamedTuple):
    until: int
    """No row in it is later than this."""
    path: Path
    version: int
    size: int
    written_at: float

    @property
    def name(self) -> str:
        return self.path.name


def listed(folder: Path) -> list[Segment]:
    """Oldest first. Files with other names are not ours."""
    found = []
    for name in os.listdir(folder):
        if match := _NAME.fullmatch(name):
            with contextlib.suppress(FileNotFoundError):  # Another process has compacted it.
                status = (folder / name).stat()
                found.append(
                    Segment(int(match[1]), folder / name, int(match[2]), status.st_size, status.st_mtime)
                )
    return sorted(found)


def write(folder: Path, batch: Batch) -> Path:
    times = [*(call.started_at for call in batch.calls), *(level.at for level in batch.levels), *batch.starts]
    path = folder / f"{math.ceil(max(times, default=0))}-{os.urandom(8).hex()}.v{FORMAT}.jsonl.gz"
    header = {"format": FORMAT, "call": StoredCall._fields, "level": Level._fields, "start": ["at"]}
    rows = [
        header,
        *(("call", *call) for call in batch.calls),
        *(("level", *level) for level in batch.levels),
        *(("start", at) for at in batch.starts),
    ]
    encode = json.JSONEncoder(separators=(",", ":")).encode
    data = gzip.compress("".join(f"{encode(row)}\n" for row in rows).encode(), compresslevel=6)
    try:
        with path.open("xb") as file:
            file.write(data)
            file.flush()
            with contextlib.suppress(OSError):  # Not every mount has it. Closing reports a failed upload.
                os.fsync(file.fileno())
    except OSError:
        with contextlib.suppress(OSError):
            path.unlink()
        raise
    return path


def read(path: Path) -> Batch:
    """Raises Damaged, Newer, or the OSError of a disk that cannot be read."""
    data = path.read_bytes()
    try:
        with gzip.open(io.BytesIO(data)) as file:
            text = file.read(_MOST_BYTES + 1)
        if len(text) > _MOST_BYTES:
            raise ValueError("it is larger than any segment")
        first, *lines = text.splitlines()
        if json.loads(first)["format"] > FORMAT:
            raise Newer
        rows: dict[str, list[Any]] = {"call": [], "level": [], "start": []}
        for line in lines:
            kind, *values = json.loads(line)
            rows[kind].append(values)
        return Batch(
            [_checked_call(StoredCall._make(values)) for values in rows["call"]],
            [_checked_level(Level._make(values)) for values in rows["level"]],
            [_checked_start(*values) for values in rows["start"]],
        )
    except (OSError, EOFError, zlib.error, ValueError, TypeError, KeyError, RecursionError) as error:
        raise Damaged(f"{type(error).__name__}: {error}") from None


def _checker(row: type[tuple[Any, ...]]) -> Callable[[Any], None]:
    """A row that the store could not take must be found here, where only its own file is at stake."""
    kinds = []
    for hint in typing.get_type_hints(row).values():
        options = typing.get_args(hint) or (hint,)
        allowed = {kind if isinstance(kind, type) else str for kind in options}
        kinds.append(allowed | {int} if float in allowed else allowed)

    def check(values: tuple[Any, ...]) -> None:
        for value, allowed in zip(values, kinds, strict=True):
            kind = type(value)
            if kind not in allowed or (kind in (int, float) and not abs(value) < _MOST_NUMBER):
                raise ValueError("a value is of the wrong kind")
            if kind is str and not value.isascii():
                value.encode()  # It fails on a lone surrogate.

    return check


_check_call, _check_level = _checker(StoredCall), _checker(Level)


def _checked_call(call: StoredCall) -> StoredCall:
    _check_call(call)
    if call.outcome not in OUTCOMES or call.source not in _SOURCES:
        raise ValueError("a call has an unknown outcome or source")
    return call


def _checked_level(level: Level) -> Level:
    _check_level(level)
    if level.width not in KEPT_S:
        raise ValueError("a level has an unknown width")
    return level


def _checked_start(at: float) -> float:
    if not 0 <= at < _MOST_NUMBER:
        raise ValueError("a start has no time")
    return at
