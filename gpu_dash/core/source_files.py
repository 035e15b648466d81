"""Tells whose code a file holds: gpu_dash's, a library's or the app's."""

import os
import re

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARY = re.compile(r"-packages[/\\]|[/\\]lib[/\\]python3|^<frozen")
_GENERATED_FILE = re.compile(
    r"^<(eval_with_key|template)|torchinductor_|(transformers|diffusers)_modules[/\\]"
)
"""Matches code that a library has compiled or downloaded, and keeps outside its own folder."""


def is_gpu_dash_file(filename: str) -> bool:
    return filename.startswith(_PACKAGE)


def is_library_file(filename: str) -> bool:
    return _LIBRARY.search(filename) is not None


def is_app_file(filename: str) -> bool:
    return not (is_gpu_dash_file(filename) or is_library_file(filename) or _GENERATED_FILE.search(filename))


def without_folder(path: str) -> str:
    """Return the last part of a stored path, which may have been written on Windows or on Linux."""
    return path.replace("\\", "/").rpartition("/")[2]
