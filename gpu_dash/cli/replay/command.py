"""Finds a failed call's arguments and its app's file, and starts the process that runs the call again."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from ...core import environment
from ...core.source_files import is_library_file
from ...errors import GPUDashError
from ...history import StoredCall, paths
from ...history.details import input_files
from ...history.details.recorder import NOT_REPLAYED
from .. import common, show

_APP_PROCESS = f"{__package__}.app_process"
_EMULATOR = ["-m", "gpu_dash", "emulate", "--cold-start=0", "--tier=pro"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    show.add_id_argument(parser)
    parser.add_argument("--app", metavar="FILE", help="the app's file (default: the one that made the call)")
    parser.add_argument(
        "--on",
        choices=["local", "emulator"],
        help="where to run it (default: local, or emulator with --emulated)",
    )
    common.add_history_options(parser)
    parser.set_defaults(run=_replay)


def _replay(arguments: argparse.Namespace) -> int:
    with common.open_history(arguments) as (settings, stored):
        call = show.find_call(stored.store, arguments)
    if (path := input_files.find(paths.inputs_folders(settings, arguments.emulated), call.id)) is None:
        raise GPUDashError(_why_not_kept(call))
    inputs = input_files.InputFile(path)
    app = _find_app(arguments.app, inputs)
    is_emulated = (arguments.on or ("emulator" if arguments.emulated else "local")) == "emulator"
    common.say(f"Running {call.function} of {app} again{' on the emulator' * is_emulated}.")
    command = [*_EMULATOR, "-m", _APP_PROCESS, "--"] if is_emulated else ["-m", _APP_PROCESS]
    with tempfile.TemporaryDirectory(prefix="gpu-dash-replay-") as scratch:
        status = subprocess.call(
            [sys.executable, *command, str(path.absolute()), str(app)],
            cwd=_working_folder(app, inputs),
            env=os.environ | {environment.REPLAY_VARIABLE: scratch},
        )
    if status < 0:
        common.say(
            f"The app's process was ended by signal {-status}. With --on emulator, only a worker would be."
        )
    return status if status >= 0 else 128 - status


def _why_not_kept(call: StoredCall) -> str:
    if call.outcome in NOT_REPLAYED:
        return (
            f"The arguments of a call with the outcome {call.outcome} are not kept, so it cannot be replayed."
        )
    return (
        'This call\'s arguments are not stored. With the setting store_inputs = "failed", the latest '
        f"{input_files.MAX_CALLS} failed calls keep theirs."
    )


def _working_folder(app: Path, stored: input_files.InputFile) -> Path:
    """Return the folder that the app ran in, so that its relative paths work. It may be above the app's."""
    with stored.reading():
        ran_in = Path(stored.listing.get("working_folder", ""))
        for script in map(Path, stored.listing["scripts"]):
            parts = script.relative_to(ran_in).parts if script.is_relative_to(ran_in) else ()
            if parts and app.parts[-len(parts) :] == parts:
                return app.parents[len(parts) - 1]
    return app.parent


def _find_app(given: str | None, stored: input_files.InputFile) -> Path:
    """Return the app's file. A call from a Space has paths that exist here only by their last part."""
    if given is not None:
        if not os.path.isfile(given):
            raise GPUDashError(f"There is no file {given}.")
        return Path(given).absolute()
    with stored.reading():
        scripts = [Path(script) for script in stored.listing["scripts"] if not is_library_file(script)]
    here = Path.cwd()
    for script in scripts:
        by_name = here / script.name
        for path in (script, by_name) if script.is_relative_to(here) else (by_name, script):
            if path.suffix == ".py" and path.is_file():
                return path
    if (here / "app.py").is_file():
        return here / "app.py"
    raise GPUDashError("The app's file was not found. Run this in the app's folder, or give --app.")
