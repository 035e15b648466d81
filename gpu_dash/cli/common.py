"""Helpers that several commands use: option types, output, and access to stored history."""

from __future__ import annotations

import argparse
import contextlib
import json
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import TypeVar

from ..config import parsers
from ..config.settings import Settings
from ..core.text import printable
from ..dashboard import address
from ..history import paths, snapshot

T = TypeVar("T")


def argument_type(parse: Callable[[object], T]) -> Callable[[str], T]:
    """Turn a parser that raises ValueError into an argparse `type` that shows the parser's message."""

    def read(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{error}, not {text!r}") from None

    return read


seconds = argument_type(partial(parsers.seconds, zero=True))
megabytes = argument_type(parsers.megabytes)


def say(text: str) -> None:
    """Print a message to stderr.

    Write errors are ignored, so that `gpu-dash` keeps running if its terminal is closed.
    """
    with contextlib.suppress(OSError):
        print(f"gpu-dash: {printable(text)}", file=sys.stderr, flush=True)


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="write JSON")


def print_result(arguments: argparse.Namespace, data: object, text: str) -> None:
    """Print `data` as JSON if `--json` was given, else print `text`."""
    print_text(json.dumps(data, indent=2) if arguments.json else text)


def print_text(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def section_lines(sections: Mapping[str, Iterable[str]]) -> Iterator[str]:
    """Yield each section that has lines: an empty line, its title, and its lines indented."""
    for title, lines in sections.items():
        if body := [f"  {line}".expandtabs() for line in lines]:
            yield from ("", title, *body)


def utc_time(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(at))


def add_history_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--home", metavar="FOLDER", help="the local store's folder (default: GPU_DASH_HOME)")
    parser.add_argument("--archive", metavar="FOLDER", help="the archive (default: GPU_DASH_ARCHIVE_DIR)")
    parser.add_argument("--emulated", action="store_true", help="read the history of `gpu-dash emulate`")


def settings_for(arguments: argparse.Namespace) -> Settings:
    given = {"home": arguments.home, "archive_dir": arguments.archive}
    return Settings(**{name: value for name, value in given.items() if value})


@contextlib.contextmanager
def open_history(arguments: argparse.Namespace) -> Iterator[tuple[Settings, snapshot.Snapshot]]:
    """Yield the settings and a temporary copy of the stored history.

    Any problems with reading the history are printed first.
    """
    settings = settings_for(arguments)
    # Exit normally on SIGTERM, so that the temporary copy is deleted.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with snapshot.take(*paths.store_and_archive(settings, arguments.emulated)) as stored:
        for problem in stored.problems:
            say(problem)
        emulator = None if arguments.emulated else address.read(settings, emulated=True)
        if emulator is not None and emulator.at > stored.store.last_start():
            say("The app last ran on the emulator, which has its own history. Add --emulated to read that.")
        yield settings, stored
