"""Keeps the unchanged `spaces` client away from the user's files.

When it packs weights, the client empties its offload folder and deletes the files of the Hub's cache that it
has packed. On a Space that saves disk. Here it gets a new folder, and a pattern that matches no file.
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
_NO_FILE = "/dev/null/nothing"

# It waits for its input to close, which happens even when the emulator is killed outright.
_REMOVER = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1], ignore_errors=True)"


class NoFolder(Exception):
    """No folder can hold the packed weights."""


@contextlib.contextmanager
def safe_variables() -> Iterator[dict[str, str]]:
    """Give the client's environment variables, and delete the packed weights afterwards."""
    folder = _make_folder()
    remover = [sys.executable, "-I", "-S", "-c", _REMOVER, folder]
    with subprocess.Popen(remover, stdin=subprocess.PIPE, start_new_session=True):
        yield {_FOLDER_VARIABLE: os.path.join(folder, "tensors"), _PRUNE_VARIABLE: _NO_FILE}


def check_client() -> None:
    """Import the client before the app can change those variables, and exit unless it has obeyed them."""
    for name, value in vars(importlib.import_module("spaces.config").Config).items():
        wanted = _NO_FILE if "prune" in name else os.environ[_FOLDER_VARIABLE] if "offload" in name else None
        if wanted is not None and isinstance(value, str) and value != wanted:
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
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        os.close(os.open(file.name, os.O_WRONLY | os.O_DIRECT))
