"""Manages the archive: a folder of small files, called segments, that survives loss of the local store.

Processes may share the folder without locks. A segment is deleted only when it is older than the retention
period or over the size cap, or when a merged copy of its rows has been read back. Two processes that merge
the same segments make duplicate rows, which the store ignores.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...core.clock import DAY_S
from ..migrations import FORMAT
from ..rows import Batch
from ..store import Store
from . import segments
from .segments import Contents, Segment

_DAMAGED_FOLDER = "damaged"
_ROWS_PER_SEGMENT = 5000

_CALLS_PER_RESTORE_STEP = 1000
_ROWS_PER_RESTORE = 400
_MAX_UPLOAD_S = 600
"""A file that looks damaged may still be uploading, until it is this old."""
_SMALL_BYTES = 2**19
_MERGED_BYTES = 2**21
_MERGE_TODAY_AT = 30
"""Today's small segments are merged once there are this many."""


class Archive:
    """Reads and writes one archive folder.

    Methods raise OSError if the folder cannot be used. A bad file raises nothing, and is listed by
    `warnings`.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._problems: dict[str, str] = {}
        """Why each unreadable segment cannot be read, by its name."""
        self._newer_format: set[str] = set()
        self._header_hashes: dict[str, int] = {}
        """A hash of each segment's header, by the segment's name.

        Segments with different headers cannot be merged. The hashes show this without a read at each sync.
        """

    def _list_segments(self) -> list[Segment]:
        """Return the segments whose format we can read, oldest first. Drop cached data on deleted ones."""
        listed = segments.list_folder(self.folder)
        names = {segment.name for segment in listed}
        self._newer_format |= {segment.name for segment in listed if segment.format > FORMAT}
        self._newer_format &= names
        self._problems = {name: why for name, why in self._problems.items() if name in names}
        self._header_hashes = {name: value for name, value in self._header_hashes.items() if name in names}
        return [segment for segment in listed if segment.name not in self._newer_format]

    def warnings(self, include_set_aside: bool = True) -> list[str]:
        found = [f"{name} {why}" for name, why in sorted(self._problems.items())[:3]]
        if len(self._problems) > len(found):
            found.append(f"{len(self._problems) - len(found)} more files of the archive cannot be read.")
        if count := len(self._newer_format):
            found.append(f"Archive files from a newer gpu_dash are left untouched and unread: {count}.")
        with contextlib.suppress(OSError):
            if include_set_aside and (count := len(os.listdir(self.folder / _DAMAGED_FOLDER))):
                found.append(
                    f"Damaged files have been set aside in {self.folder / _DAMAGED_FOLDER}: {count}."
                )
        return found

    def send(self, store: Store) -> None:
        """Write to the archive every row of the store that the archive does not have yet."""
        known, names = store.known_segments(), os.listdir(self.folder)
        is_new_or_emptied = known and known.isdisjoint(names)
        damaged = os.listdir(self.folder / _DAMAGED_FOLDER) if _DAMAGED_FOLDER in names else []
        if is_new_or_emptied or known.intersection(damaged):
            store.mark_all_unarchived()
        while any(batch := store.unarchived(_ROWS_PER_SEGMENT)):
            for part in _split_by_day(batch):
                name = segments.write(self.folder, part).name
                store.mark_archived(part)
                store.update_known_segments(add=[name])
            if max(map(len, batch)) < _ROWS_PER_SEGMENT:
                break

    def restore(self, store: Store, since: float, may_move: bool = True) -> Iterator[int]:
        """Copy segments that the store has not seen into it, newest first. Yield how many are left.

        Without `may_move`, a damaged segment is reported at once, and is left where it is.
        """
        known, listed = store.known_segments(), self._list_segments()
        due = [
            segment for segment in reversed(listed) if segment.name not in known and segment.until >= since
        ]
        unstored: dict[str, Batch] = {}
        for done, segment in enumerate(due, start=1):
            if (
                segment.until > store.pruned_until()
                and (contents := self._read(segment, may_move)) is not None
            ):
                unstored[segment.name] = contents.batch
            # Small segments are stored together, because each write has to update the same roll-ups.
            rows = sum(len(batch.calls) + len(batch.peaks) + 1 for batch in unstored.values())
            if unstored and (rows >= _ROWS_PER_RESTORE or done == len(due)):
                for _ in _store_segments(store, unstored):
                    yield len(due) - done + len(unstored)
                unstored = {}
            yield len(due) - done + len(unstored)
        if gone := known - {segment.name for segment in listed}:
            store.update_known_segments(remove=gone)

    def _read(self, segment: Segment, may_move: bool = True) -> Contents | None:
        self._problems.pop(segment.name, None)
        try:
            contents = segments.read(segment.path)
        except FileNotFoundError:
            pass  # Another process has merged it. A later sync will find the merged segment.
        except segments.NewerFormat:
            self._newer_format.add(segment.name)
        except OSError as error:
            self._problems[segment.name] = f"cannot be read: {error.strerror}."
        except segments.Damaged as damage:
            if not may_move or time.time() - segment.written_at > _MAX_UPLOAD_S:
                self._problems[segment.name] = f"is damaged, and is skipped ({damage})."
                if may_move:
                    self._set_aside(segment)
        else:
            self._header_hashes[segment.name] = hash(contents.header)
            return contents
        return None

    def _set_aside(self, segment: Segment) -> None:
        with contextlib.suppress(OSError):  # If renaming fails, the file stays and is still reported.
            (self.folder / _DAMAGED_FOLDER).mkdir(exist_ok=True)
            segment.path.rename(self.folder / _DAMAGED_FOLDER / segment.name)
            del self._problems[segment.name]

    def prune_and_merge(self, store: Store, before: float, max_bytes: float, now: float) -> Iterator[None]:
        """Delete segments that are too old or over the size cap, and merge small ones.

        This yields after each segment, so that the caller can pause.
        """
        kept: list[Segment] = []
        total_bytes = 0
        for segment in reversed(self._list_segments()):
            total_bytes += segment.size
            if segment.until >= before and (total_bytes <= max_bytes or not kept):
                kept.append(segment)
            elif self._read(segment) is not None:  # Never delete a damaged or newer-format segment.
                segment.path.unlink(missing_ok=True)
                yield
        for group in _groups_to_merge(kept[::-1], time.time()):
            yield from self._merge(group, store, now)

    def _merge(self, group: list[Segment], store: Store, now: float) -> Iterator[None]:
        """Merge only segments with the same header, so each gpu_dash version can still read its own rows."""
        hashes = {self._header_hashes.get(segment.name) for segment in group}
        if None not in hashes and len(hashes) == len(group):
            return
        by_header: dict[str, dict[Segment, Contents]] = collections.defaultdict(dict)
        for segment in group:
            if (contents := self._read(segment)) is not None:
                by_header[contents.header][segment] = contents
            yield
        for parts in by_header.values():
            # If a part is gone, another process has just merged them.
            if len(parts) > 1 and all(part.path.exists() for part in parts):
                path = segments.write_merged(self.folder, parts, now)
                if store.known_segments() >= {part.name for part in parts}:
                    store.update_known_segments(add=[path.name])
                with contextlib.suppress(FileNotFoundError, segments.Damaged):
                    segments.read(path)
                    for part in parts:
                        part.path.unlink(missing_ok=True)


def _split_by_day(batch: Batch) -> Iterator[Batch]:
    """Split a batch into one batch for each day.

    Each batch becomes one file, which is deleted only when its newest row expires. So a file with several
    days would keep its old rows too long.
    """
    days: dict[float, tuple[list[Any], list[Any], list[Any]]] = collections.defaultdict(lambda: ([], [], []))
    for call in batch.calls:
        days[call.started_at // DAY_S][0].append(call)
    for peak in batch.peaks:
        days[peak.at // DAY_S][1].append(peak)
    for at in batch.starts:
        days[at // DAY_S][2].append(at)
    return map(Batch._make, days.values())


def _groups_to_merge(kept: list[Segment], now: float) -> Iterator[list[Segment]]:
    """Yield groups of small segments to merge. Each group is from one day.

    Today's segments are yielded once there are many, and a past day's once there are two.
    """
    small = (segment for segment in kept if segment.size < _SMALL_BYTES)
    for day, group in itertools.groupby(small, key=lambda segment: segment.until // DAY_S):
        of_day = list(group)
        if len(of_day) >= (_MERGE_TODAY_AT if day >= now // DAY_S else 2):
            parts, total_bytes = collections.defaultdict(list), 0
            for segment in of_day:
                total_bytes += segment.size
                parts[total_bytes // _MERGED_BYTES].append(segment)
            yield from parts.values()


def _store_segments(store: Store, batches: dict[str, Batch]) -> Iterator[None]:
    """Add the rows of these segments, which are given by name, to the store. Yield after each step."""
    calls, peaks, starts = ([*itertools.chain(*rows)] for rows in zip(*batches.values(), strict=True))
    for start in range(0, len(calls), _CALLS_PER_RESTORE_STEP):
        store.add(Batch(calls[start : start + _CALLS_PER_RESTORE_STEP]), archived=True)
        yield
    store.add(Batch((), peaks, starts), archived=True)
    store.update_known_segments(add=batches)
