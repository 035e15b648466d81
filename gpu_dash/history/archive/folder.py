"""The folder of segments that outlasts the local store, and that several processes may share without locks.

A file is deleted only when it is past the retention or the size cap, or when a merged copy of its rows has
been read back. Two processes that merge the same files make duplicates, which the store ignores.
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

from ..rows import DAY_S, Batch, Level, StoredCall
from ..store import Store
from . import segments
from .segments import Segment

SET_ASIDE = "damaged"
ROWS_IN_A_SEGMENT = 5000

_ROWS_AT_ONCE = 1000
_UPLOAD_S = 600
"""A file that cannot be read may, until it is this old, still be on its way."""
_SMALL_BYTES = 2**19
_MERGED_BYTES = 2**21
_CROWD = 30


class Archive:
    """Its methods raise OSError. Faults of single files are noted in `notes`, and stop nothing else."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.notes: dict[str, str] = {}
        self._newer: set[str] = set()

    def _ours(self) -> list[Segment]:
        listed = segments.listed(self.folder)
        self._newer |= {segment.name for segment in listed if segment.version > segments.FORMAT}
        self._newer &= {segment.name for segment in listed}
        self.notes = {
            segment.name: self.notes[segment.name] for segment in listed if segment.name in self.notes
        }
        return [segment for segment in listed if segment.name not in self._newer]

    def warnings(self, set_aside: bool = True) -> list[str]:
        found = [f"{name} {why}" for name, why in itertools.islice(self.notes.items(), 3)]
        if len(self.notes) > len(found):
            found.append(f"{len(self.notes) - len(found)} more files of the archive cannot be read.")
        if self._newer:
            found.append(
                f"Archive files from a newer gpu_dash are left untouched and unread: {len(self._newer)}."
            )
        with contextlib.suppress(OSError):
            if set_aside and (count := len(os.listdir(self.folder / SET_ASIDE))):
                found.append(f"Damaged files have been set aside in {self.folder / SET_ASIDE}: {count}.")
        return found

    def send(self, store: Store) -> None:
        """Write all that the archive lacks."""
        held = store.segments()
        names = os.listdir(self.folder)
        is_another = held and held.isdisjoint(names)  # Or it has been emptied.
        if is_another or (SET_ASIDE in names and held.intersection(os.listdir(self.folder / SET_ASIDE))):
            store.forget_archive()
        while any(batch := store.unarchived(ROWS_IN_A_SEGMENT)):
            for part in _by_day(batch):
                name = segments.write(self.folder, part).name
                store.mark_archived(part)
                store.note_segments(held=[name])
            if max(map(len, batch)) < ROWS_IN_A_SEGMENT:
                break

    def restore(self, store: Store, since: float, may_move: bool = True) -> Iterator[int]:
        """Add the segments that the store has not seen, newest first. Each step yields how many are left."""
        held, ours = store.segments(), self._ours()
        due = [segment for segment in reversed(ours) if segment.name not in held and segment.until >= since]
        for done, segment in enumerate(due):
            if segment.until <= store.horizon() or (batch := self._read(segment, may_move)) is None:
                continue
            for start in range(0, len(batch.calls), _ROWS_AT_ONCE):
                store.add(Batch(batch.calls[start : start + _ROWS_AT_ONCE]), archived=True)
                yield len(due) - done
            store.add(batch._replace(calls=()), archived=True)
            store.note_segments(held=[segment.name])
            yield len(due) - done - 1
        if gone := held - {segment.name for segment in ours}:
            store.note_segments(gone=gone)

    def _read(self, segment: Segment, may_move: bool = True) -> Batch | None:
        self.notes.pop(segment.name, None)
        try:
            return segments.read(segment.path)
        except FileNotFoundError:
            pass  # Another process has merged it into one that we will meet.
        except segments.Newer:
            self._newer.add(segment.name)
        except OSError as error:
            self.notes[segment.name] = f"cannot be read: {error.strerror}."
        except segments.Damaged as damage:
            if not may_move or time.time() - segment.written_at > _UPLOAD_S:
                self.notes[segment.name] = f"is damaged, and is skipped ({damage})."
                if may_move:
                    self._set_aside(segment)
        return None

    def _set_aside(self, segment: Segment) -> None:
        with contextlib.suppress(OSError):  # On a mount that cannot rename, it stays and keeps its note.
            (self.folder / SET_ASIDE).mkdir(exist_ok=True)
            segment.path.rename(self.folder / SET_ASIDE / segment.name)
            del self.notes[segment.name]

    def tidy(self, store: Store, before: float, most_bytes: float, now: float) -> Iterator[None]:
        """Delete what is too old or too much, and merge small segments. It yields between files."""
        kept: list[Segment] = []
        total = 0
        for segment in reversed(self._ours()):
            total += segment.size
            if segment.until >= before and (total <= most_bytes or not kept):
                kept.append(segment)
            elif self._read(segment) is not None:  # One that is newer or damaged is spared.
                segment.path.unlink(missing_ok=True)
                yield
        for crowd in _crowds(kept[::-1], time.time()):
            yield from self._merge(crowd, store, now)

    def _merge(self, crowd: list[Segment], store: Store, now: float) -> Iterator[None]:
        batches = {}
        for segment in crowd:
            if (batch := self._read(segment)) is not None:
                batches[segment] = batch
            yield
        if len(batches) > 1 and all(part.path.exists() for part in batches):  # Or another has just done it.
            path = segments.write(self.folder, _joined(list(batches.values()), now))
            if store.segments() >= {part.name for part in batches}:
                store.note_segments(held=[path.name])
            with contextlib.suppress(FileNotFoundError, segments.Damaged):
                segments.read(path)
                for part in batches:
                    part.path.unlink(missing_ok=True)


def _by_day(batch: Batch) -> Iterator[Batch]:
    """A segment is kept for as long as its newest row, so it must not hold much older ones."""
    days: dict[float, tuple[list[Any], list[Any], list[Any]]] = collections.defaultdict(lambda: ([], [], []))
    for call in batch.calls:
        days[call.started_at // DAY_S][0].append(call)
    for level in batch.levels:
        days[level.at // DAY_S][1].append(level)
    for at in batch.starts:
        days[at // DAY_S][2].append(at)
    return map(Batch._make, days.values())


def _crowds(kept: list[Segment], now: float) -> Iterator[list[Segment]]:
    """The small segments of each day: of today once there are many, and of a past day if there are two."""
    small = (segment for segment in kept if segment.size < _SMALL_BYTES)
    for day, group in itertools.groupby(small, key=lambda segment: segment.until // DAY_S):
        own = list(group)
        if len(own) >= (_CROWD if day >= now // DAY_S else 2):
            totals = itertools.accumulate(segment.size for segment in own)
            for _, part in itertools.groupby(zip(totals, own, strict=True), lambda p: p[0] // _MERGED_BYTES):
                yield [segment for _, segment in part]


def _joined(batches: list[Batch], now: float) -> Batch:
    calls: dict[str, StoredCall] = {call.id: call for batch in batches for call in batch.calls}
    levels: dict[tuple[object, ...], Level] = {}
    for level in (level for batch in batches for level in batch.levels):
        # `now` lags after a jump of the clock. Rows from after the jump age by the system clock.
        if level.is_kept(now if level.at <= now else time.time()):
            other = levels.get(level[:3], level)
            used = [value for value in (level.used_mb, other.used_mb) if value is not None]
            reserved_mb = max(level.reserved_mb, other.reserved_mb)
            levels[level[:3]] = level._replace(used_mb=max(used, default=None), reserved_mb=reserved_mb)
    starts = sorted({at for batch in batches for at in batch.starts})
    return Batch(sorted(calls.values(), key=lambda call: call.started_at), [*levels.values()], starts)
