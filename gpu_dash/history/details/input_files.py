"""Keeps the arguments of the latest failed calls, in a zip file each, in the home folder and the archive."""

from __future__ import annotations

import contextlib
import io
import json
import os
import re
import sys
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...core.records import CallRecord
from ...core.signature import Args, Kwargs, UserFunction
from ...errors import GPUDashError
from ..archive import files
from . import arguments
from .arguments import MAX_BYTES

MAX_CALLS = 50
SHARE_OF_CAP = 0.25
"""The share of `max_history_mb` that these files may take."""
_NAME = re.compile(r"(\d{1,11})\.\d{3}-(\w+)\.zip")
_LISTING = "call.json"
_MAX_LISTING_BYTES = 4 * MAX_BYTES
"""JSON can take twelve bytes for a character, which counts as four."""


class Inputs(NamedTuple):
    """A copy of one call's arguments."""

    listing: dict[str, Any]
    attachments: list[bytes]
    size_bytes: int


def copy_arguments(function: UserFunction, args: Args, kwargs: Kwargs) -> Inputs:
    modules = ["__main__", str(getattr(function.target, "__module__", ""))]
    encoder = arguments.Encoder()
    named = [
        {"name": name, "is_keyword": name in kwargs, "value": encoder.encode_argument(name, value)}
        for name, value in function.name_arguments(args, kwargs).items()
    ]
    scripts = [*filter(None, map(_file_of, modules))]
    listing = {"format": 1, "scripts": scripts, "working_folder": os.getcwd(), "arguments": named}
    return Inputs(listing, encoder.attachments, encoder.size_bytes)


def _file_of(module: str) -> str | None:
    file = getattr(sys.modules.get(module), "__file__", None)
    return file and os.path.abspath(file)


def write(folder: Path, record: CallRecord, inputs: Inputs) -> None:
    data = io.BytesIO()
    about_call = {"function": record.function, "outcome": record.outcome, "error_type": record.error_type}
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(_LISTING, json.dumps(inputs.listing | about_call))
        for number, attachment in enumerate(inputs.attachments):
            archive.writestr(str(number), attachment)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    files.write_new(folder / f"{record.started_at:.3f}-{record.id}.zip", data.getvalue())


def prune(folder: Path, before: float, max_history_bytes: float) -> int:
    """Delete the files that are too old, too many or too large. Return the size of the others."""
    sizes = _sizes(folder)
    kept = _to_keep(sizes, before, max_history_bytes)
    for name in sizes.keys() - kept:
        (folder / name).unlink(missing_ok=True)
    return sum(sizes[name] for name in kept)


def copy_new(folder: Path, to: Path, max_history_bytes: float) -> None:
    """Copy to the archive each file that it lacks, or has only a part of, and would keep."""
    own, archived = _sizes(folder), _sizes(to)
    for name in _to_keep(archived | own, 0, max_history_bytes) & own.keys():
        if archived.get(name, 0) < own[name]:
            to.mkdir(exist_ok=True)
            (to / name).unlink(missing_ok=True)
            with contextlib.suppress(FileNotFoundError, FileExistsError):  # Another process was first.
                files.write_new(to / name, (folder / name).read_bytes())


def _to_keep(sizes: dict[str, int], before: float, max_history_bytes: float) -> set[str]:
    kept, room_bytes = set[str](), SHARE_OF_CAP * max_history_bytes
    for name in sorted(sizes, reverse=True):
        if len(kept) < MAX_CALLS and sizes[name] <= room_bytes and int(name.partition(".")[0]) >= before:
            kept.add(name)
            room_bytes -= sizes[name]
    return kept


def _sizes(folder: Path) -> dict[str, int]:
    return files.sizes(folder, _NAME)


def find(folders: Iterable[Path], call_id: str) -> Path | None:
    """Return the file with a call's arguments, from the first folder that has it."""
    for folder in folders:
        with contextlib.suppress(OSError):
            if name := next((name for name in _sizes(folder) if name.endswith(f"-{call_id}.zip")), None):
                return folder / name
    return None


class InputFile:
    """The stored arguments of one call. Any method raises GPUDashError if the file cannot be read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self.reading():
            self.listing: dict[str, Any] = json.loads(self._read(_LISTING, _MAX_LISTING_BYTES))
            if self.listing["format"] != 1:
                raise GPUDashError(f"{path} is from a newer gpu_dash.")

    def describe(self) -> dict[str, Any]:
        """Return each argument by name, in a form for a person to read."""
        with self.reading():
            return {
                str(each["name"]): arguments.describe(each["value"]) for each in self.listing["arguments"]
            }

    def attachment(self, number: int) -> bytes:
        with self.reading():
            return self._read(str(number), MAX_BYTES)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Turn the errors of a damaged file into a GPUDashError."""
        try:
            yield
        except (
            OSError,
            EOFError,
            zipfile.BadZipFile,
            zlib.error,
            ValueError,
            TypeError,
            LookupError,
        ) as error:
            raise GPUDashError(f"{self.path} cannot be read: {type(error).__name__}: {error}.") from None

    def _read(self, name: str, max_bytes: int) -> bytes:
        with zipfile.ZipFile(self.path) as archive, archive.open(name) as file:
            if len(data := file.read(max_bytes + 1)) > max_bytes:
                raise ValueError("it is larger than any stored call")
        return data
