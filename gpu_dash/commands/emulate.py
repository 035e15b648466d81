"""`gpu-dash emulate`."""

from __future__ import annotations

import argparse
import os
import sys
from functools import partial

from .. import quantities
from ..emulator.scheduler import Rules
from ..quota import TIERS
from . import arguments as shared


def add(parser: argparse.ArgumentParser) -> None:
    defaults = Rules()

    def add_seconds(flag: str, default: float | None, about: str) -> None:
        about += "" if default is None else f" (default: {default:g})"
        parser.add_argument(flag, type=shared.seconds, default=default, metavar="SECONDS", help=about)

    tiers = ", ".join(f"{tier} {seconds} s" for tier, seconds in TIERS.items())
    parser.add_argument(
        "--tier", choices=TIERS, default=defaults.tier, help=f"the visitor: {tiers} (default: %(default)s)"
    )
    add_seconds("--quota", None, "the visitor's daily quota, in place of the tier's")
    add_seconds("--cold-start", defaults.cold_start_s, "time that a new worker takes to start")
    parser.add_argument(
        "--gpus",
        type=shared.typed(partial(quantities.count, least=0)),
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
    from ..emulator.supervisor import run

    rules = Rules(
        tier=arguments.tier,
        quota_s=arguments.quota,
        cold_start_s=arguments.cold_start,
        gpus=arguments.gpus,
        queue_timeout_s=arguments.queue_timeout,
        max_duration_s=arguments.max_duration,
    )
    return run(rules, [*(["-m"] if arguments.module else []), arguments.app, *arguments.app_arguments])
