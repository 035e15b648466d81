"""`gpu-dash export`, `serve` and `advise`: the commands that read stored history."""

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
from . import common


def add_export_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", choices=export.FORMATS, default="csv", help="(default: %(default)s)")
    common.add_history_options(parser)
    parser.set_defaults(run=_export)


def _export(arguments: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", newline="")
    with common.open_history(arguments) as (_, stored):
        try:
            sys.stdout.writelines(export.all_calls(stored.store, arguments.format))
            sys.stdout.flush()
        except OSError as error:
            # Discard the remaining output. Otherwise Python would try to flush it at exit, and fail again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            # A broken pipe only means that the reader, such as `head`, stopped early.
            if not isinstance(error, BrokenPipeError):
                raise GPUDashError(f"The export could not be written: {error.strerror}.") from None
        return 1 if stored.problems else 0


def add_serve_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_history_options(parser)
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument(
        "--port", type=common.argument_type(_parse_port), help="(default: the first free port from 7860 up)"
    )
    parser.set_defaults(run=_serve)


def _parse_port(value: object) -> int:
    if (port := parsers.count(value)) > 65_535:
        raise ValueError("must be at most 65535")
    return port


def _serve(arguments: argparse.Namespace) -> int:
    from ..dashboard.standalone import serve

    with common.open_history(arguments) as (settings, stored):
        serve(stored, settings, arguments.host, arguments.port, arguments.emulated)
    return 0


def add_advise_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_json_option(parser)
    common.add_history_options(parser)
    parser.set_defaults(run=_advise)


def _advise(arguments: argparse.Namespace) -> int:
    with common.open_history(arguments) as (settings, stored):
        items, notes = advice.report(stored.store, advice.App(settings, paths.is_durable(settings)))
    if arguments.emulated:
        notes.append("These calls ran on the emulator, so their times and memory are not a Space's.")
    text = "\n\n".join([*(item.as_text() for item in items), *map(printable, notes)])
    data = {"advice": [item.as_json() for item in items], "notes": notes}
    common.print_result(arguments, data, text or "The calls so far suggest no change.")
    return 1 if stored.problems else 0
