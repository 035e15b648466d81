"""Runs the tests marked `everywhere` and `zerogpu` under `gpu-dash emulate`, in shards that can run at once.

Each shard has an emulator and a pytest of its own. The outer pytest's `-m`, `-k`, other paths and
ignored files apply to it too.
To run some tests directly: gpu-dash emulate <RULES> -m pytest -- tests/limits/test_limits.py
"""

import os
import re
from pathlib import Path

import pytest
from support.processes import EMULATE, ROOT, run

RULES = ["--cold-start=0.2", "--gpus=2", "--queue-timeout=2", "--quota=5000", "--max-duration=10000"]
TESTS = (ROOT / "tests").resolve()
SHARD_OF_FOLDER = {"runners": "runners", "limits": "limits-and-runtime", "runtime": "limits-and-runtime"}


def chosen_tests(config):
    """Yield the other files and test ids that the command line names, or all files if it names no other."""
    others = [argument for argument in config.args if Path(__file__).name not in argument]
    ignored = {(config.invocation_params.dir / path).resolve() for path in config.option.ignore or ()}
    for argument in others or [str(TESTS)]:
        path = (config.invocation_params.dir / argument).resolve()
        yield from sorted(set(path.rglob("test_*.py")) - ignored) if path.is_dir() else [path]


def pytest_generate_tests(metafunc):
    shards = {}
    for path in chosen_tests(metafunc.config):
        folder = os.path.relpath(path, TESTS).partition(os.sep)[0]
        shards.setdefault(SHARD_OF_FOLDER.get(folder, "others"), []).append(path)
    metafunc.parametrize("paths", shards.values(), ids=list(shards))


@pytest.mark.timeout(1200)
def test_on_the_real_spaces_client(pytestconfig, paths):
    options = pytestconfig.option
    selection = ["-q", "-p", "no:cacheprovider", "-m", options.markexpr, "-k", options.keyword, *paths]
    emulate = [*EMULATE, f"--device={options.emulate_on}", *RULES]
    status, output = run([*emulate, "-m", "pytest", "--", *selection], timeout=1180)

    if status == pytest.ExitCode.NO_TESTS_COLLECTED:
        pytest.skip("the selection has no test for this shard")
    if status != 0:
        failed = re.findall(r"^(?:FAILED|ERROR) \S*?(test_\w+\.py.*?)(?: - .*)?$", output, re.MULTILINE)
        pytest.fail(f"{', '.join(failed) or f'Exit status {status}'}\n\n{output}", pytrace=False)
    print(output.splitlines()[-1])  # `pytest -rP` shows how many ran.
