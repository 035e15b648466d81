"""`gpu-dash emulate`: runs an app on a local emulation of ZeroGPU."""

from __future__ import annotations

import argparse
import os
import sys
from functools import partial

from ..config import parsers
from ..core.quota import TIERS
from ..devices import inventory, nvml
from ..emulator.scheduler import Rules
from . import common
from .doctor import machine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    defaults = Rules()

    def add_seconds(flag: str, default: float | None, help_text: str) -> None:
        help_text += "" if default is None else f" (default: {default:g})"
        parser.add_argument(flag, type=common.seconds, default=default, metavar="SECONDS", help=help_text)

    parser.add_argument(
        "--device",
        choices=["cpu", "cuda"],
        default="cpu",
        help="cpu fakes a GPU on the CPU; cuda uses this machine's GPUs (default: %(default)s)",
    )
    tiers = ", ".join(f"{tier} {seconds} s" for tier, seconds in TIERS.items())
    parser.add_argument(
        "--tier",
        choices=TIERS,
        default=defaults.tier,
        help=f"the visitor's tier and daily quota: {tiers} (default: %(default)s)",
    )
    add_seconds("--quota", None, "the visitor's daily quota, instead of the tier's quota")
    add_seconds(
        "--cold-start",
        None,
        f"time added to a new worker's start (default: {defaults.cold_start_s:g}, or 0 with --device cuda)",
    )
    parser.add_argument(
        "--gpus",
        type=common.argument_type(partial(parsers.count, minimum=0)),
        metavar="N",
        help=f"calls that can run at once (default: {defaults.gpus}, or one per GPU with --device cuda)",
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
    from ..emulator.offload import NoFolder
    from ..emulator.supervisor import run

    uuids = _usable_gpu_uuids(parser) if arguments.device == "cuda" else ()
    defaults = Rules(cold_start_s=0, gpus=len(uuids)) if uuids else Rules()
    rules = Rules(
        tier=arguments.tier,
        quota_s=arguments.quota,
        cold_start_s=defaults.cold_start_s if arguments.cold_start is None else arguments.cold_start,
        gpus=defaults.gpus if arguments.gpus is None else arguments.gpus,
        queue_timeout_s=arguments.queue_timeout,
        max_duration_s=arguments.max_duration,
        gpu_uuids=uuids,
    )
    try:
        return run(rules, [*(["-m"] if arguments.module else []), arguments.app, *arguments.app_arguments])
    except NoFolder as error:
        parser.error(str(error))


def _usable_gpu_uuids(parser: argparse.ArgumentParser) -> tuple[str, ...]:
    """Return the UUIDs of the visible GPUs, or exit with the reason why torch cannot use them."""
    if not (gpus := nvml.visible_gpus()):
        parser.error(f"--device cuda needs a GPU. {inventory.explain_no_gpu()}")
    if without_uuid := [gpu.device for gpu in gpus if gpu.uuid is None]:
        parser.error(
            f"--device cuda needs each GPU's UUID, and NVIDIA's driver gives none for {without_uuid[0]}."
        )
    if (torch := machine.ask_torch()) is None:
        parser.error("--device cuda needs a CUDA build of torch, and torch is not installed.")
    for finding in machine.check_torch(torch, nvml.driver(), gpus):
        if finding.level == "problem":
            parser.error(f"--device cuda cannot run: {finding.text} {finding.cure}")
    return tuple(str(gpu.uuid) for gpu in gpus)
