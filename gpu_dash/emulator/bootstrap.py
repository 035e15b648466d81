"""The entry point of the app's process under the emulator. It applies the patches, then runs the app."""

from __future__ import annotations

import importlib.machinery
import os
import runpy
import sys

from ..core.environment import EMULATOR_VARIABLE, has_fake_gpu
from . import checks, lacks, notices, offload, patches


def _main(arguments: list[str]) -> None:
    # Set this variable here, not in the parent process. If it were set from the start, importing gpu_dash
    # would import `spaces` at once, before the patches are ready.
    os.environ["SPACES_ZERO_GPU"] = "true"
    if arguments[0] != "-m":
        sys.path[0] = os.path.dirname(os.path.abspath(arguments[0]))
    _check_for_shadowed_client(sys.path[0])
    if has_fake_gpu():
        patches.fake_gpu(cold_start_s=float(os.environ[EMULATOR_VARIABLE]))
    else:
        # This also imports `spaces`. If Gradio imported it first, `spaces` could not patch Gradio's `launch`.
        offload.check_client()
    patches.add_visitor_token()
    checks.install()
    try:
        _run_app(arguments)
    except Exception as error:
        lacks.warn_if_emulator_limit(error)
        raise


def _check_for_shadowed_client(folder: str) -> None:
    """Warn if the app has its own copy of `spaces`, and stop if that is a stub, which cannot be emulated."""
    own = importlib.machinery.PathFinder.find_spec("spaces", [folder])
    if own is None or own.origin is None:  # A folder with no __init__.py hides nothing.
        return
    notices.warn(
        f"Python imports {own.origin} in place of the installed `spaces` package, and would on a Space too. "
        "Delete or rename it. The real package also works without ZeroGPU."
    )
    if not os.path.isdir(os.path.join(folder, "spaces", "zero")):
        sys.exit(1)


def _run_app(arguments: list[str]) -> None:
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(os.path.abspath(arguments[0]), run_name="__main__")


if __name__ == "__main__":
    _main(sys.argv[1:])
