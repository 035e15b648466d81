"""Copies the `profiles` table to and from a folder of the archive.

As with a segment, a file is written once under a unique name. The table is small, so the files are not
merged: when there are too many, the whole table is written again, and its earlier files are deleted.
"""

from __future__ import annotations

import gzip
import json
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from ...core import failures
from ..archive import files
from ..database import Database
from ..rows import DAY_S
from . import table
from .table import Row

_NAME = re.compile(r"(\d{1,11})-[0-9a-f]{16}\.profiles1\.gz")
"""A file's name begins with the time of its oldest call."""
_ROWS_PER_FILE = 500
_MAX_FILES = 60
_MAX_FILE_BYTES = 2**27
_DAMAGE = (
    gzip.BadGzipFile,
    EOFError,
    zlib.error,
    ValueError,
    TypeError,
    KeyError,
    AttributeError,
    RecursionError,
)


class ProfileArchive:
    def __init__(self, archive_folder: Path) -> None:
        self._folder = archive_folder / "profiles"
        self._unreadable: set[tuple[str, int]] = set()
        """The name and size of each damaged file. A file that was still being uploaded changes its size."""

    def send(self, database: Database) -> None:
        if _known(database) and not self._sizes():  # The archive is new, or has been emptied.
            table.mark_all_unarchived(database)
        while rows := table.unarchived(database, _ROWS_PER_FILE):
            self._folder.mkdir(exist_ok=True)
            name = f"{int(max(0, rows[0].started_at))}-{os.urandom(8).hex()}.profiles1.gz"
            files.write_new(self._folder / name, gzip.compress(b"".join(map(_line_of, rows)), 6))
            table.mark_archived(database, rows)
            _remember(database, name)

    def restore(self, database: Database) -> Iterator[None]:
        """Add the rows of each file that the store has not seen. Yield after each file."""
        sizes, known = self._sizes(), _known(database)
        for name, size in sorted(sizes.items(), reverse=True):
            if name not in known and (name, size) not in self._unreadable:
                if (rows := self._read(name)) is None:
                    self._unreadable.add((name, size))
                else:
                    table.add(database, rows, archived=True)
                    _remember(database, name)
                yield
        if gone := known - sizes.keys():
            with database.transaction() as connection:
                connection.executemany("DELETE FROM profile_files WHERE name = ?", zip(gone))

    def rewrite_if_due(self, database: Database, before: float, max_history_bytes: float) -> None:
        """Replace the files if they are too many or too large, or hold calls from well before `before`."""
        known = _known(database)
        sizes = {name: size for name, size in self._sizes().items() if name in known}
        if (
            len(sizes) > _MAX_FILES
            or sum(sizes.values()) > table.SHARE_OF_CAP * max_history_bytes
            or any(int(name.partition("-")[0]) < before - DAY_S for name in sizes)
        ):
            table.prune(database, max_history_bytes)
            table.mark_all_unarchived(database)
            self.send(database)
            for name in sizes:
                (self._folder / name).unlink(missing_ok=True)

    def size_bytes(self) -> int:
        return sum(self._sizes().values())

    def _sizes(self) -> dict[str, int]:
        return files.sizes(self._folder, _NAME)

    def _read(self, name: str) -> list[Row] | None:
        try:
            with gzip.open(self._folder / name) as file:
                return [*map(_row_of, file.read(_MAX_FILE_BYTES).splitlines())] or None
        except (FileNotFoundError, *_DAMAGE):
            return None


def _line_of(row: Row) -> bytes:
    profile = row.profile_json()
    return json.dumps(row._asdict() | {"profile": profile and profile.decode()}).encode() + b"\n"


def _row_of(line: bytes) -> Row:
    found = json.loads(line)
    return Row(
        failures.clip(found["id"]),
        failures.clip(found["function"]),
        failures.clip(found["outcome"]),
        float(found["started_at"]),
        None if found["run_s"] is None else float(found["run_s"]),
        None if found["output"] is None else failures.clip(found["output"], len(line)),
        None if found["profile"] is None else zlib.compress(str(found["profile"]).encode()),
    )


def _known(database: Database) -> set[str]:
    """Return the names of the files that this store has written or restored."""
    return {name for (name,) in database.table("name", "profile_files")}


def _remember(database: Database, name: str) -> None:
    with database.transaction():
        database.insert("INSERT OR IGNORE INTO profile_files (name)", [(name,)])
