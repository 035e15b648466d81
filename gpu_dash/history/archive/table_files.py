"""Copies a small table of the store to and from a folder of the archive.

As with a segment, a file is written once under a unique name. The table is small, so the files are not
merged: when there are too many, the whole table is written again, and its earlier files are deleted.
"""

from __future__ import annotations

import gzip
import json
import os
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from ..database import Database
from . import files

MAX_FILES = 60
_ROWS_PER_FILE = 500
_MAX_FILE_BYTES = 2**27
_DAMAGE = (
    gzip.BadGzipFile,
    EOFError,
    zlib.error,
    ValueError,
    TypeError,
    KeyError,
    AttributeError,
    OverflowError,
    RecursionError,
)

Row = TypeVar("Row")


class _Table(Protocol[Row]):
    """The module that reads and writes a table of the store. The table has the column `archived`."""

    def unarchived(self, database: Database, limit: int) -> list[Row]: ...
    def mark_archived(self, database: Database, rows: Sequence[Row], /) -> None: ...
    def add(self, database: Database, rows: Sequence[Row], /, archived: bool = False) -> None: ...


class TableFiles(ABC, Generic[Row]):
    """The files of one table. Each line of a file is a JSON object.

    Args:
        name: The name of the table, and of its folder in the archive.
        names_table: The table that lists the files which the store has written or restored.
    """

    def __init__(self, archive_folder: Path, table: _Table[Row], name: str, names_table: str) -> None:
        self._folder, self._table = archive_folder / name, table
        self._name, self._names_table = name, names_table
        self._file_name = re.compile(rf"\d{{1,11}}-[0-9a-f]{{16}}\.{name}1\.gz")
        self._unreadable: set[tuple[str, int]] = set()
        """The name and size of each damaged file. A file that was still being uploaded changes its size."""

    @abstractmethod
    def _time_of(self, row: Row) -> float:
        """Return the time of a row. A file's name begins with the time of its first row."""

    @abstractmethod
    def _to_json(self, row: Row) -> dict[str, Any]: ...

    @abstractmethod
    def _from_json(self, found: Any) -> Row: ...

    def send(self, database: Database) -> None:
        if self._known(database) and not self._sizes():  # The archive is new, or has been emptied.
            self._mark_all_unarchived(database)
        while rows := self._table.unarchived(database, _ROWS_PER_FILE):
            self._folder.mkdir(exist_ok=True)
            name = f"{int(max(0, self._time_of(rows[0])))}-{os.urandom(8).hex()}.{self._name}1.gz"
            lines = "".join(f"{json.dumps(self._to_json(row))}\n" for row in rows)
            files.write_new(self._folder / name, gzip.compress(lines.encode(), 6))
            self._table.mark_archived(database, rows)
            self._remember(database, name)

    def restore(self, database: Database) -> Iterator[None]:
        """Add the rows of each file that the store has not seen. Yield after each file."""
        sizes, known = self._sizes(), self._known(database)
        for name, size in sorted(sizes.items(), reverse=True):
            if name not in known and (name, size) not in self._unreadable:
                if (rows := self._read(name)) is None:
                    self._unreadable.add((name, size))
                else:
                    self._table.add(database, rows, archived=True)
                    self._remember(database, name)
                yield
        if gone := known - sizes.keys():
            with database.transaction() as connection:
                connection.executemany(f"DELETE FROM {self._names_table} WHERE name = ?", zip(gone))

    def size_bytes(self) -> int:
        return sum(self._sizes().values())

    def _known_sizes(self, database: Database) -> dict[str, int]:
        """Return the size of each file whose rows the store has had, by name."""
        known = self._known(database)
        return {name: size for name, size in self._sizes().items() if name in known}

    def _replace(self, database: Database, names: Iterable[str]) -> None:
        """Write the whole table again, and then delete these files."""
        self._mark_all_unarchived(database)
        self.send(database)
        for name in names:
            (self._folder / name).unlink(missing_ok=True)

    def _sizes(self) -> dict[str, int]:
        return files.sizes(self._folder, self._file_name)

    def _read(self, name: str) -> list[Row] | None:
        try:
            with gzip.open(self._folder / name) as file:
                lines = file.read(_MAX_FILE_BYTES).splitlines()
            return [self._from_json(json.loads(line)) for line in lines] or None
        except (FileNotFoundError, *_DAMAGE):
            return None

    def _known(self, database: Database) -> set[str]:
        return {name for (name,) in database.table("name", self._names_table)}

    def _remember(self, database: Database, name: str) -> None:
        with database.transaction():
            database.insert(f"INSERT OR IGNORE INTO {self._names_table} (name)", [(name,)])

    def _mark_all_unarchived(self, database: Database) -> None:
        with database.transaction() as connection:
            connection.execute(f"UPDATE {self._name} SET archived = 0")
