"""What several commands share: typed options, their messages, and stored history."""

from __future__ import annotations

import argparse
import contextlib
import json
import signal
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from ..config import parsers
from ..config.settings import Settings
from ..core.text import printable
from ..history import paths, snapshot

T = TypeVar("T")


def typed(reader: Callable[[object], T]) -> Callable[[str], T]:
    def read(text: str) -> T:
        try:
            return reader(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{error}, not {text!r}") from None

    return read


seconds = typed(partial(parsers.seconds, zero=True))
megabytes = typed(parsers.megabytes)


def say(text: str) -> None:
    """A terminal that has gone must not end the work."""
    with contextlib.suppress(OSError):
        print(f"gpu-dash: {printable(text)}", file=sys.stderr, flush=True)


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="write JSON")


def report(arguments: argparse.Namespace, data: object, text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(
        json.dumps(data, indent=2)
        if arguments.json
        else text.encode(encoding, "backslashreplace").decode(encoding)
    )


def add_history(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--home", metavar="FOLDER", help="the local store's folder (default: GPU_DASH_HOME)")
    parser.add_argument("--archive", metavar="FOLDER", help="the archive (default: GPU_DASH_ARCHIVE_DIR)")
    parser.add_argument("--emulated", action="store_true", help="read the history of `gpu-dash emulate`")


@contextlib.contextmanager
def history(arguments: argparse.Namespace) -> Iterator[tuple[Settings, snapshot.Snapshot]]:
    given = {"home": arguments.home, "archive_dir": arguments.archive}
    settings = Settings(**{name: value for name, value in given.items() if value})
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So that the copy is deleted.
    with snapshot.taken(*paths.store_and_archive(settings, arguments.emulated)) as taken:
        for problem in taken.problems:
            say(problem)
        yield settings, taken
