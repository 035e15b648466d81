"""The `gpu-dash` command."""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import metadata
from typing import TypeVar

from . import quantities
from .emulator.scheduler import Rules
from .errors import GPUDashError
from .history import export, places, snapshot
from .insights import advice
from .insights.advice.items import printable
from .quota import TIERS
from .settings import Settings

T = TypeVar("T")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gpu-dash", description="Tools for Spaces that use a GPU.")
    parser.add_argument("--version", action="version", version=f"gpu-dash {_version()}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    about = "Run a Gradio app as ZeroGPU would: the real spaces client, a local scheduler, and the CPU."
    _add_emulate(commands.add_parser("emulate", help=about, description=about))
    about = "Write every call in the local store and the archive to standard output, oldest first."
    _add_export(commands.add_parser("export", help=about, description=about))
    about = "Show the stored history in the Stats tab, with no app running."
    _add_serve(commands.add_parser("serve", help=about, description=about))
    about = "Say what to change so that visitors get more runs and fewer failures, by the stored history."
    _add_advise(commands.add_parser("advise", help=about, description=about))
    arguments = parser.parse_args(argv)
    try:
        status: int = arguments.run(arguments)
    except GPUDashError as error:
        parser.exit(1, f"gpu-dash: {error}\n")
    return status


def _version() -> str:
    try:
        return metadata.version("gpu-dash")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _typed(reader: Callable[[object], T]) -> Callable[[str], T]:
    def read(text: str) -> T:
        try:
            return reader(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{error}, not {text!r}") from None

    return read


def _add_emulate(parser: argparse.ArgumentParser) -> None:
    defaults = Rules()

    def add_seconds(flag: str, default: float | None, about: str) -> None:
        reader = _typed(partial(quantities.seconds, zero=True))
        about += "" if default is None else f" (default: {default:g})"
        parser.add_argument(flag, type=reader, default=default, metavar="SECONDS", help=about)

    tiers = ", ".join(f"{tier} {seconds} s" for tier, seconds in TIERS.items())
    parser.add_argument(
        "--tier", choices=TIERS, default=defaults.tier, help=f"the visitor: {tiers} (default: %(default)s)"
    )
    add_seconds("--quota", None, "the visitor's daily quota, in place of the tier's")
    add_seconds("--cold-start", defaults.cold_start_s, "time that a new worker takes to start")
    parser.add_argument(
        "--gpus",
        type=_typed(partial(quantities.count, least=0)),
        default=defaults.gpus,
        metavar="N",
        help="calls that can run at once (default: %(default)s)",
    )
    add_seconds("--queue-timeout", defaults.queue_timeout_s, "longest wait for a GPU")
    add_seconds("--max-duration", defaults.max_duration_s, "longest reservation that is allowed")
    parser.add_argument("-m", dest="module", action="store_true", help="APP is a module, as for python -m")
    parser.add_argument("app", metavar="APP", help="the app's file")
    parser.add_argument(
        "app_arguments",
        nargs="*",
        default=[],
        metavar="ARGUMENT",
        help="passed to the app; put them after --",
    )
    parser.set_defaults(run=partial(_emulate, parser))


def _emulate(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    if not sys.platform.startswith("linux"):
        parser.error("the spaces client forks and reads /proc, so this needs Linux, WSL or a container")
    if not arguments.module and not os.path.isfile(arguments.app):
        parser.error(f"there is no file {arguments.app}")
    from .emulator.supervisor import run

    rules = Rules(
        tier=arguments.tier,
        quota_s=arguments.quota,
        cold_start_s=arguments.cold_start,
        gpus=arguments.gpus,
        queue_timeout_s=arguments.queue_timeout,
        max_duration_s=arguments.max_duration,
    )
    return run(rules, [*(["-m"] if arguments.module else []), arguments.app, *arguments.app_arguments])


def _add_history_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--home", metavar="FOLDER", help="the local store's folder (default: GPU_DASH_HOME)")
    parser.add_argument("--archive", metavar="FOLDER", help="the archive (default: GPU_DASH_ARCHIVE_DIR)")
    parser.add_argument("--emulated", action="store_true", help="read the history of `gpu-dash emulate`")


@contextlib.contextmanager
def _history(arguments: argparse.Namespace) -> Iterator[tuple[Settings, snapshot.Snapshot]]:
    given = {"home": arguments.home, "archive_dir": arguments.archive}
    settings = Settings(**{name: value for name, value in given.items() if value})
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So that the copy is deleted.
    with snapshot.taken(*places.of(settings, arguments.emulated)) as taken:
        for problem in taken.problems:
            print(f"gpu-dash: {problem}", file=sys.stderr)
        yield settings, taken


def _add_export(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", choices=export.FORMATS, default="csv", help="(default: %(default)s)")
    _add_history_options(parser)
    parser.set_defaults(run=_export)


def _export(arguments: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", newline="")
    with _history(arguments) as (_, taken):
        try:
            sys.stdout.writelines(export.everything(taken.store, arguments.format))
            sys.stdout.flush()
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python tries again at exit.
            if not isinstance(error, BrokenPipeError):  # Its reader, such as `head`, has had enough.
                raise GPUDashError(f"The export could not be written: {error.strerror}.") from None
        return 1 if taken.problems else 0


def _add_serve(parser: argparse.ArgumentParser) -> None:
    _add_history_options(parser)
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=_typed(_port), help="(default: the first that is free from 7860)")
    parser.set_defaults(run=_serve)


def _port(value: object) -> int:
    if (port := quantities.count(value)) > 65_535:
        raise ValueError("must be at most 65535")
    return port


def _serve(arguments: argparse.Namespace) -> int:
    from .dashboard.standalone import serve

    with _history(arguments) as (settings, taken):
        serve(taken, settings, arguments.host, arguments.port)
    return 0


def _add_advise(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="write JSON")
    _add_history_options(parser)
    parser.set_defaults(run=_advise)


def _advise(arguments: argparse.Namespace) -> int:
    with _history(arguments) as (settings, taken):
        report = advice.report(taken.store, advice.App(settings, places.is_durable(settings)))
    if arguments.emulated:
        report.notes.append("These calls ran on the emulator, so their times and memory are not a GPU's.")
    if arguments.json:
        print(
            json.dumps(
                {"advice": [item.as_json() for item in report.advice], "notes": report.notes}, indent=2
            )
        )
    else:
        parts = [*(item.as_text() for item in report.advice), *map(printable, report.notes)]
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        print("\n\n".join(parts) or "The calls so far suggest no change.")
    return 1 if taken.problems else 0
