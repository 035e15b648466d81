"""`gpu-dash export`, `serve` and `advise`, which read stored history."""

from __future__ import annotations

import argparse
import io
import os
import sys

from ..config import parsers
from ..core.text import printable
from ..errors import GPUDashError
from ..history import export, paths
from ..insights import advice
from . import common as shared


def add_export(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", choices=export.FORMATS, default="csv", help="(default: %(default)s)")
    shared.add_history(parser)
    parser.set_defaults(run=_export)


def _export(arguments: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", newline="")
    with shared.history(arguments) as (_, taken):
        try:
            sys.stdout.writelines(export.everything(taken.store, arguments.format))
            sys.stdout.flush()
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python tries again at exit.
            if not isinstance(error, BrokenPipeError):  # Its reader, such as `head`, has had enough.
                raise GPUDashError(f"The export could not be written: {error.strerror}.") from None
        return 1 if taken.problems else 0


def add_serve(parser: argparse.ArgumentParser) -> None:
    shared.add_history(parser)
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument(
        "--port", type=shared.typed(_port), help="(default: the first that is free from 7860)"
    )
    parser.set_defaults(run=_serve)


def _port(value: object) -> int:
    if (port := parsers.count(value)) > 65_535:
        raise ValueError("must be at most 65535")
    return port


def _serve(arguments: argparse.Namespace) -> int:
    from ..dashboard.standalone import serve

    with shared.history(arguments) as (settings, taken):
        serve(taken, settings, arguments.host, arguments.port)
    return 0


def add_advise(parser: argparse.ArgumentParser) -> None:
    shared.add_json(parser)
    shared.add_history(parser)
    parser.set_defaults(run=_advise)


def _advise(arguments: argparse.Namespace) -> int:
    with shared.history(arguments) as (settings, taken):
        items, notes = advice.report(taken.store, advice.App(settings, paths.is_durable(settings)))
    if arguments.emulated:
        notes.append("These calls ran on the emulator, so their times and memory are not a Space's.")
    text = "\n\n".join([*(item.as_text() for item in items), *map(printable, notes)])
    data = {"advice": [item.as_json() for item in items], "notes": notes}
    shared.report(arguments, data, text or "The calls so far suggest no change.")
    return 1 if taken.problems else 0
