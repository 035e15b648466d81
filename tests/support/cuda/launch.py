"""Builds the stand-in, and runs this Python on it with the given arguments.

python tests/support/cuda/launch.py --cards 2 -- -m pytest -m gpu
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

MAX_CARDS = 6
CONTEXT_MB = 256
FIRST_SLICE = "MIG-aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa"


def build(folder: Path) -> Path:
    """Compile one library, which is the runtime, the driver and NVML, and return its path."""
    headers = Path(sysconfig.get_path("purelib"), "nvidia", "cu13", "include")
    if not all((headers / name).exists() for name in ("cuda_runtime_api.h", "crt")):
        sys.exit(f"{headers} lacks CUDA 13's headers. `make test-cuda` installs them, in .venv-cuda.")
    if shutil.which("cc") is None:
        sys.exit("The stand-in needs a C compiler, and there is no cc on PATH.")
    library, sources = folder / "libcuda.so.1", sorted(Path(__file__).parent.glob("*.c"))
    flags = ["-shared", "-fPIC", "-fexceptions", "-pthread", "-Wall", f"-Wl,-soname,{library.name}"]
    subprocess.run(["cc", *flags, "-isystem", headers, "-o", library, *sources, "-ldl"], check=True)
    (folder / "libnvidia-ml.so.1").symlink_to(library)
    return library


def environment(library: Path, cards: int, megabytes: int, mig: bool) -> dict[str, str]:
    """Return the variables that put a process, and all that it starts, on the stand-in."""
    variables = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    for name, first in (("LD_PRELOAD", library), ("LD_LIBRARY_PATH", library.parent)):
        variables[name] = os.pathsep.join(filter(None, [str(first), os.environ.get(name)]))
    if mig:
        variables["CUDA_VISIBLE_DEVICES"] = FIRST_SLICE
    return variables | {
        "STAND_IN_CUDA_CARDS": str(cards),
        "STAND_IN_CUDA_MB": str(megabytes),
        "STAND_IN_CUDA_MIG": str(int(mig)),
        "STAND_IN_CUDA_FILE": str(library.with_name("memory")),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description="Run this Python on a stand-in CUDA runtime.")
    parser.add_argument("--cards", type=int, choices=range(MAX_CARDS + 1), default=1, help="default: 1")
    parser.add_argument("--mb", type=int, default=16384, help="each card's size (default: %(default)s)")
    parser.add_argument("--mig", action="store_true", help="show one MIG slice of that size")
    parser.add_argument("python", nargs="+", metavar="ARGUMENT", help="Python's arguments; put them after --")
    options = parser.parse_args()
    if options.mb <= CONTEXT_MB:
        parser.error(f"--mb must be over {CONTEXT_MB}, which each process's context takes")
    with tempfile.TemporaryDirectory(prefix="stand-in-cuda-") as folder:
        variables = environment(build(Path(folder)), options.cards, options.mb, options.mig)
        process = subprocess.Popen([sys.executable, *options.python], env=variables)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal sends Ctrl-C to the child too.
        signal.signal(signal.SIGTERM, lambda number, _frame: process.send_signal(number))
        status = process.wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
