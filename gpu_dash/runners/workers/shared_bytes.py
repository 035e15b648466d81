"""A value in shared memory that a worker keeps replacing, and that stays whole if the worker is killed."""

from __future__ import annotations

import struct
import zlib

_HEADER = struct.Struct("II")
"""The length of a value, and its checksum."""


def write(memory: memoryview, version: int, data: bytes) -> bool:
    """Store a new version of the value, unless it is too long. Versions take turns in the memory's halves."""
    half = _half(memory, version)
    if _HEADER.size + len(data) > len(half):
        return False
    half[: _HEADER.size + len(data)] = _HEADER.pack(len(data), zlib.crc32(data)) + data
    return True


def read(memory: memoryview, version: int) -> bytes | None:
    """Return a version that was written in full or, if the worker is already replacing it, the next one."""
    for half in (_half(memory, version), _half(memory, version + 1)):
        length, checksum = _HEADER.unpack_from(half)
        data = bytes(half[_HEADER.size : _HEADER.size + length])
        if length and zlib.crc32(data) == checksum:
            return data
    return None


def _half(memory: memoryview, version: int) -> memoryview:
    size = len(memory) // 2
    return memory[size:] if version % 2 else memory[:size]
