"""Writes, reads and merges segments, which are the files of the archive.

A segment is written once, from start to end, under a unique name. Unless it is damaged, it is never changed
or renamed. So it needs no lock, and works on a bucket. The same row may be in several segments.

A segment's first line is its header. It names the columns of each kind of row (call, memory level or app
start), and rows are read by those names. A later version may add columns, kinds of row, outcomes and sources.
Reading skips unknown columns and kinds; merging keeps them.
"""

from __future__ import annotations

import contextlib
import gzip
import io
import json
import math
import operator
import os
import re
import time
import typing
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..migrations import FORMAT
from ..rows import CALL_DEFAULTS, CALL_TYPES, SLOT_RETENTION_S, Batch, MemoryPeak, StoredCall
from . import files

_NAME = re.compile(r"(\d{1,11})-[0-9a-f]{16}\.v(\d{1,6})\.jsonl\.gz")
_MAX_BYTES = 2**28
_MAX_NUMBER = 2**63
_COLUMN_TYPES = {"call": CALL_TYPES, "level": typing.get_type_hints(MemoryPeak), "start": {"at": float}}
"""The kinds of row that this version knows, with the type of each column."""

_encode = json.JSONEncoder(separators=(",", ":")).encode


class Damaged(Exception):
    pass


class NewerFormat(Exception):
    pass


class Segment(NamedTuple):
    """A segment's file, as the folder lists it."""

    until: int
    """No row in it is later than this Unix time."""
    path: Path
    format: int
    size: int
    written_at: float

    @property
    def name(self) -> str:
        return self.path.name


class Contents(NamedTuple):
    """The header and rows of one segment."""

    header: str
    """The first line."""
    batch: Batch
    """The rows that this version knows."""
    lines: list[tuple[str, Any]]
    """Each line after the header, as written, with its row from `batch`. An unknown row is `None`."""


def list_folder(folder: Path) -> list[Segment]:
    """Return the segments in a folder, oldest first. Files with other names are ignored."""
    found = []
    for name in os.listdir(folder):
        if match := _NAME.fullmatch(name):
            with contextlib.suppress(FileNotFoundError):  # Another process has just merged it.
                status = (folder / name).stat()
                found.append(
                    Segment(int(match[1]), folder / name, int(match[2]), status.st_size, status.st_mtime)
                )
    return sorted(found)


def write(folder: Path, batch: Batch) -> Path:
    times = [*(call.started_at for call in batch.calls), *(peak.at for peak in batch.peaks), *batch.starts]
    rows = [
        {"format": FORMAT} | {kind: list(columns) for kind, columns in _COLUMN_TYPES.items()},
        *(("call", *call) for call in batch.calls),
        *(("level", *peak) for peak in batch.peaks),
        *(("start", at) for at in batch.starts),
    ]
    return _write_lines(folder, math.ceil(max(times, default=0)), FORMAT, map(_encode, rows))


def write_merged(folder: Path, parts: dict[Segment, Contents], now: float) -> Path:
    """Merge segments that have the same header into a new segment. `now` comes from `RetentionClock`.

    Lines are copied as they are, so unknown columns and rows are kept, and the result has the same format as
    its parts.
    """
    calls: dict[str, tuple[float, str]] = {}
    peaks: dict[tuple[int, int, str], dict[str, MemoryPeak]] = {}
    other_lines: dict[str, None] = {}
    for line, row in (pair for contents in parts.values() for pair in contents.lines):
        if isinstance(row, StoredCall):
            calls[row.id] = row.started_at, line
        elif not isinstance(row, MemoryPeak):
            other_lines[line] = None
        # A row later than `now` was written after a clock jump, so use the system clock for its age.
        elif row.is_kept(now if row.at <= now else time.time()):
            peaks.setdefault((row.width, row.at, row.device), {})[line] = row
    header = next(iter(parts.values())).header
    columns = json.loads(header)
    may_drop_peaks = set(columns.get("level", ())) <= set(MemoryPeak._fields)
    lines = [header, *(line for _, line in sorted(calls.values()))]
    for same_slot in peaks.values():
        lines += _highest_peaks(same_slot) if may_drop_peaks else same_slot
    until = max(segment.until for segment in parts)
    return _write_lines(folder, until, columns["format"], [*lines, *other_lines])


def _highest_peaks(peaks: dict[str, MemoryPeak]) -> set[str]:
    """Return the line with the most memory used and the line with the most reserved. They may be the same."""
    figures = {
        line: (-1 if peak.used_mb is None else peak.used_mb, peak.reserved_mb) for line, peak in peaks.items()
    }
    return {max(figures, key=lambda line: figures[line]), max(figures, key=lambda line: figures[line][::-1])}


def _write_lines(folder: Path, until: int, format_number: int, lines: Iterable[str]) -> Path:
    path = folder / f"{until}-{os.urandom(8).hex()}.v{format_number}.jsonl.gz"
    files.write_new(path, gzip.compress("".join(f"{line}\n" for line in lines).encode(), compresslevel=6))
    return path


def read(path: Path) -> Contents:
    """Read a segment. Raises Damaged, NewerFormat, or OSError if the disk cannot be read."""
    data = path.read_bytes()
    try:
        with gzip.open(io.BytesIO(data)) as file:
            text = file.read(_MAX_BYTES + 1)
        if len(text) > _MAX_BYTES:
            raise ValueError("it is larger than any segment")
        header, *lines = text.splitlines()
        columns = json.loads(header)
        if operator.index(columns["format"]) > FORMAT:
            raise NewerFormat
        if columns["format"] < 1:
            raise ValueError("it has no format")
        return Contents(header.decode(), *_parse(columns, [line.decode() for line in lines]))
    except (OSError, EOFError, zlib.error, ValueError, TypeError, KeyError, RecursionError) as error:
        raise Damaged(f"{type(error).__name__}: {error}") from None


def _parse(columns: dict[str, Any], lines: list[str]) -> tuple[Batch, list[tuple[str, Any]]]:
    readers = {kind: _row_reader(kind, columns[kind]) for kind in _COLUMN_TYPES if kind in columns}
    calls, peaks, starts = [], [], []
    parsed = []
    for line in lines:
        values = json.loads(line)
        if not (isinstance(values, list) and values and isinstance(values[0], str)):
            raise ValueError("a line is not a row")
        row: Any = None
        if (kind := values.pop(0)) == "call":
            calls.append(row := StoredCall._make(readers[kind](values)))
        elif kind == "level" and (peak := MemoryPeak._make(readers[kind](values))).width in SLOT_RETENTION_S:
            peaks.append(row := peak)
        elif kind == "start":
            (row,) = readers[kind](values)
            if row < 0:
                raise ValueError("a start has a negative time")
            starts.append(row)
        parsed.append((line, row))
    return Batch(calls, peaks, starts), parsed


def _row_reader(kind: str, names: Sequence[str]) -> Callable[[list[Any]], list[Any]]:
    """Return a function that puts a row's values in our order, fills in defaults, and checks the types.

    A value that SQLite cannot store must be caught here, so that only its segment is skipped. If it reached
    the store, the whole restore would fail.
    """
    if not all(isinstance(name, str) for name in names):
        raise ValueError("the header has a column with no name")
    missing = [name for name in _COLUMN_TYPES[kind] if name not in names]
    defaults = [CALL_DEFAULTS[name] if kind == "call" else None for name in missing]
    positions = [[*names, *missing].index(name) for name in _COLUMN_TYPES[kind]]

    def read_row(values: list[Any]) -> list[Any]:
        if len(values) != len(names):
            raise ValueError("a row does not match the header")
        values += defaults
        row = [values[position] for position in positions]
        for value, allowed in zip(row, _ALLOWED_TYPES[kind], strict=True):
            found = type(value)
            if found not in allowed or (found in (int, float) and not abs(value) < _MAX_NUMBER):
                raise ValueError("a value is missing or has the wrong type")
            if found is str and not value.isascii():
                value.encode()  # This raises for a lone surrogate, which SQLite cannot store.
        return row

    return read_row


def _json_types(hint: Any) -> set[type]:
    """Return the types that a field's value may have in JSON. A Literal allows any text."""
    allowed = {option if isinstance(option, type) else str for option in typing.get_args(hint) or (hint,)}
    return allowed | {int} if float in allowed else allowed


_ALLOWED_TYPES = {kind: [*map(_json_types, types.values())] for kind, types in _COLUMN_TYPES.items()}
