"""Short forms of the runs in benchmarks/, which make their own assertions as they go."""

import math
import signal
import subprocess
import sys

import psutil
import pytest
from support.processes import EMULATE, NO_TORCH, alive, python
from support.waiting import eventually

from benchmarks import interrupts, process_tree, stress


def test_calls_that_end_at_their_deadline_lose_no_record_slot_or_lock():
    seen = stress.deadlines(1600)

    assert seen["interrupted"] > 0 and seen["in time"] > 0  # The race went both ways.


@pytest.mark.torch
def test_time_limits_in_generate_and_in_a_tqdm_loop_change_no_later_result():
    pytest.importorskip("transformers")
    assert interrupts.run(40)["time limits"] == {"generate": 10, "stream": 10, "denoise": 20}


@pytest.mark.everywhere
def test_every_caller_returns_when_workers_are_killed_at_random():
    outcomes = stress.kills(40)

    assert sum(outcomes.values()) == 40 and outcomes.keys() - {"ok"}


@pytest.mark.everywhere
@pytest.mark.parametrize("closures", [False, True])
def test_many_calls_leave_no_thread_descriptor_child_closure_or_memory_behind(runner, closures):
    calls = 1000 if runner == "thread" else 10 if closures else 100

    growth_mb = stress.leaks(calls, closures, isolate=runner == "process")["RSS growth in MB"]

    assert growth_mb <= stress.MOST_GROWTH_MB


def test_a_worker_killed_inside_a_long_message_hangs_no_caller_and_holds_no_gpu():
    """With no disk for large values they take the client's pipe, which it then reads for ever."""
    output = python(
        """
        import os, signal, tempfile, threading, time
        from gpu_dash import WorkerDied, get_gpu_manager, zerogpu_decorator
        from support.waiting import everything_comes_back

        def die_once_sending(size):
            def kill():
                import sys
                def sends_the_result(frame):  # The client sends a short header first.
                    return frame.f_code.co_name == "_send" and frame.f_locals.get("remaining", 0) >= size
                while not any(map(sends_the_result, sys._current_frames().values())):
                    time.sleep(0.0005)
                os.kill(os.getpid(), signal.SIGKILL)
            threading.Thread(target=kill).start()
            time.sleep(0.1)
            return bytes(size)

        tempfile.tempdir = "/nonexistent"
        try:
            zerogpu_decorator(die_once_sending)(200 * 2**20)
        except WorkerDied as error:
            everything_comes_back(get_gpu_manager())
            print(error, flush=True)
        os._exit(0)
        """,
        runner=[*EMULATE, "--cold-start=0"],
        **NO_TORCH,
    )

    assert "ended while it was sending" in output


@pytest.mark.parametrize(("most_mb", "least_free_mb"), [(150, 0), (math.inf, math.inf)], ids=["used", "free"])
def test_the_soak_kills_the_whole_tree_when_memory_runs_short(most_mb, least_free_mb):
    """Neither process passes 150 MB alone."""
    code = "import os, time; os.fork(); held = b'x' * 100 * 2**20; time.sleep(120)"
    with subprocess.Popen([sys.executable, "-c", code]) as parent:
        (child,) = eventually(psutil.Process(parent.pid).children)
        with (
            pytest.raises(process_tree.OutOfRoom, match=r"the processes used \d+ MB"),
            process_tree.guarded(psutil.Process(parent.pid), most_mb, least_free_mb),
        ):
            assert parent.wait(60) == -signal.SIGKILL

    eventually(lambda: not alive(child.pid))
