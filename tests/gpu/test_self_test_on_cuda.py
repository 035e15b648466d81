"""The self-test against torch's real allocator: on a thread, with `isolate=True` and in a ZeroGPU worker."""

import json
import re
import sys

import pytest
from support.cuda import stand_in
from support.processes import EMULATE, python

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(400)]

APP = """
    import json
    from collections import UserDict
    from types import SimpleNamespace as Names
    from gpu_dash import get_gpu_manager, zerogpu_decorator
    import torch
    from gpu_dash.runtime.self_test.run import SelfTest
    from support.waiting import eventually

    function = zerogpu_decorator(len, isolate={isolate})
    test = SelfTest(get_gpu_manager()._engine, Names(headers=UserDict(), app=None), False)
    eventually(lambda: test.report, timeout=150)
    print(json.dumps([dict(test.results), torch.cuda.is_initialized()]))
"""


@pytest.mark.parametrize("runner", ["thread", "process", "zerogpu"])
def test_the_limits_pass_and_a_gpu_that_computes_nothing_fails(runner):
    command = [sys.executable]
    if runner == "zerogpu":
        pytest.importorskip("gradio")
        command = [*EMULATE, "--device=cuda"]

    output = python(APP.format(isolate=runner == "process"), command, timeout=380)
    results, started_cuda = json.loads(next(line for line in output.splitlines() if line.startswith("[{")))

    expected = "failed: .*(CUDA|CUBLAS|was wrong)" if stand_in.is_active() else "passed: .* was right"
    assert re.match(expected, ": ".join(results["GPU call"])), results
    assert (results["Memory cap"][0], results["Time limit"][0]) == ("passed", "passed"), results
    assert ("torch refused 512 MB of VRAM" in results["Memory cap"][1]) != stand_in.is_mig()
    assert started_cuda == (runner == "thread")
