"""Keeps the unpatched `spaces` client from deleting the user's files, with `--device cuda`.

When the client packs weights to disk, it empties its offload folder and deletes the packed files from the Hub
cache. On a Space, this saves disk space. Locally, it would delete the user's files. So the emulator gives the
client a new, empty offload folder, and a deletion pattern that matches no file.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

_FOLDER_VARIABLE = "ZEROGPU_OFFLOAD_DIR"
_PRUNE_VARIABLE = "ZEROGPU_MMAP_AUTOPRUNE_PATTERN"
_MATCH_NOTHING = "/dev/null/nothing"

# This subprocess deletes the folder when its stdin closes, which happens even if the emulator is killed.
_CLEANUP_SCRIPT = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1], ignore_errors=True)"


class NoFolder(Exception):
    """No usable folder was found for the packed weights."""


@contextlib.contextmanager
def safe_variables() -> Iterator[dict[str, str]]:
    """Yield the environment variables that keep the client from deleting the user's files.

    The packed weights are deleted when the `with` block ends.
    """
    folder = _make_folder()
    cleanup_command = [sys.executable, "-I", "-S", "-c", _CLEANUP_SCRIPT, folder]
    with subprocess.Popen(cleanup_command, stdin=subprocess.PIPE, start_new_session=True):
        yield {_FOLDER_VARIABLE: os.path.join(folder, "tensors"), _PRUNE_VARIABLE: _MATCH_NOTHING}


def check_client() -> None:
    """Exit unless the client uses the values from `safe_variables`.

    This imports the client, so that the app cannot change the variables before the client reads them.
    """
    for name, value in vars(importlib.import_module("spaces.config").Config).items():
        wanted = _MATCH_NOTHING if "prune" in name else os.environ[_FOLDER_VARIABLE]
        if ("prune" in name or "offload" in name) and isinstance(value, str) and value != wanted:
            raise SystemExit(
                f"gpu-dash emulate: this version of spaces could delete files in {value}, its {name}. "
                "Use --device cpu, or an older spaces."
            )


def _make_folder() -> str:
    chosen = os.environ.get(_FOLDER_VARIABLE)
    # /var/tmp comes first because /tmp is often in RAM.
    parents = [chosen] if chosen else dict.fromkeys(["/var/tmp", tempfile.gettempdir()])
    problems = []
    for parent in parents:
        try:
            os.makedirs(parent, exist_ok=True)
            _try_direct_io(parent)
            return os.path.abspath(tempfile.mkdtemp(prefix="gpu-dash-weights-", dir=parent))
        except OSError as error:
            problems.append(f"{parent} ({error.strerror})")
    raise NoFolder(
        f"spaces cannot pack weights in {' or '.join(problems)}. "
        f"Set {_FOLDER_VARIABLE} to a writable folder whose file system supports O_DIRECT."
    )


def _try_direct_io(folder: str) -> None:
    """Raise OSError if the folder does not support O_DIRECT, which the client uses to write weights."""
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        os.close(os.open(file.name, os.O_WRONLY | os.O_DIRECT))
