"""The `gpu-dash` command.

Each subcommand, or family of subcommands, has a module with a function that adds its options to a parser.
"""

from __future__ import annotations

import argparse
import os
import signal
from collections.abc import Sequence
from importlib import metadata

from ..errors import GPUDashError
from . import deploys, emulate, history, jobs, plan, run, show
from .doctor import command as doctor
from .replay import command as replay
from .status import command as status

_COMMANDS = {
    "emulate": (
        emulate.add_arguments,
        "Run a Gradio app on an emulated ZeroGPU, with the real spaces client and a local scheduler.",
    ),
    "status": (status.add_arguments, "Say whether Spaces and apps are working, and if not, why."),
    "deploys": (deploys.add_arguments, "Say what each deploy changed, and what that did to the calls."),
    "advise": (
        history.add_advise_arguments,
        "Say what to change so that visitors get more runs and fewer failures.",
    ),
    "show": (show.add_arguments, "Explain one call: its time and memory by line, its inputs and its output."),
    "replay": (replay.add_arguments, "Run a failed call again, with its stored arguments."),
    "export": (history.add_export_arguments, "Write every stored call to standard output, oldest first."),
    "serve": (history.add_serve_arguments, "Show the stored history in the Stats tab, with no app running."),
    "doctor": (
        doctor.add_arguments,
        "Check the GPUs, torch, the settings and, in a Space's folder, its files and code.",
    ),
    "plan": (
        plan.add_arguments,
        "Say how many calls fit at once on each GPU, and the max_concurrent to set.",
    ),
    "run": (run.add_arguments, "Wait for a GPU with enough free memory, and run a command on it."),
    "jobs": (
        jobs.add_arguments,
        "Run each script that is put in a folder, when a GPU has enough free memory.",
    ),
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gpu-dash", description="Tools for Spaces that use a GPU.")
    parser.add_argument("--version", action="version", version=f"gpu-dash {_version()}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for name, (add_arguments, summary) in _COMMANDS.items():
        add_arguments(commands.add_parser(name, help=summary, description=summary))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    arguments = parser.parse_args(argv)
    try:
        os.getcwd()
    except FileNotFoundError:
        parser.exit(1, "gpu-dash: The current folder has been deleted. Change to another one.\n")
    try:
        exit_status: int = arguments.run(arguments)
    except GPUDashError as error:
        parser.exit(1, f"gpu-dash: {error}\n")
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return exit_status


def _version() -> str:
    try:
        return metadata.version("gpu-dash")
    except metadata.PackageNotFoundError:
        return "(not installed)"
