"""Runs the tests marked `everywhere` and `zerogpu` in a pytest of their own, under `gpu-dash emulate`.

To run some alone: gpu-dash emulate <RULES> -m pytest -- tests/test_limits.py
"""

import pytest
from support.processes import EMULATE, ROOT, run

RULES = ["--cold-start=0.2", "--gpus=2", "--queue-timeout=2", "--quota=5000", "--max-duration=10000"]


@pytest.mark.timeout(1200)
def test_the_suite_passes_on_the_real_spaces_client(pytestconfig):
    chosen = ["-m", pytestconfig.option.markexpr, "-k", pytestconfig.option.keyword]
    selection = ["-q", "-p", "no:cacheprovider", *chosen, str(ROOT / "tests")]
    device = f"--device={pytestconfig.option.emulate_on}"
    status, output = run([*EMULATE, device, *RULES, "-m", "pytest", "--", *selection], timeout=1180)

    assert status == 0, output
    print(output.splitlines()[-1])  # `pytest -rP` shows how many ran.
