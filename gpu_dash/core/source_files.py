"""Tells whose code a source file holds (gpu_dash's, a library's or the app's), and reads its statements."""

import linecache
import os
import re

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARY = re.compile(r"-packages[/\\]|[/\\]lib[/\\]python3|^<frozen")
_GENERATED_FILE = re.compile(
    r"^<(eval_with_key|template)|torchinductor_|(transformers|diffusers)_modules[/\\]"
)
"""Matches code that a library has compiled or downloaded, and keeps outside its own folder."""
_MAX_STATEMENT_LINES = 15


def is_gpu_dash_file(filename: str) -> bool:
    return filename.startswith(_PACKAGE)


def is_library_file(filename: str) -> bool:
    return _LIBRARY.search(filename) is not None


def is_app_file(filename: str) -> bool:
    return not (is_gpu_dash_file(filename) or is_library_file(filename) or _GENERATED_FILE.search(filename))


def statement_at(filename: str, line: int) -> list[str]:
    """Return a line of source. If it leaves a bracket open, add the lines up to where that closes.

    Brackets are only counted, so one inside a string can make the result too long or too short.
    """
    lines, depth = [], 0
    for number in range(line, line + _MAX_STATEMENT_LINES):
        lines.append(text := linecache.getline(filename, number).rstrip())
        depth += sum(map(text.count, "([{")) - sum(map(text.count, ")]}"))
        if depth <= 0 or not lines[0].partition("  #")[0].endswith(("(", "[", "{", ",")):
            break
    return lines


def without_folder(path: str) -> str:
    """Return the last part of a stored path, which may have been written on Windows or on Linux."""
    return path.replace("\\", "/").rpartition("/")[2]
