"""The emulator itself: its rules, its command, and an app that knows nothing of gpu_dash."""

import importlib.util
import os
import shutil
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from support.machine import LARGE, SMALL
from support.processes import EMULATE, NO_TORCH, alive, environment, python, run, script
from support.waiting import eventually

from gpu_dash.emulator import offload
from gpu_dash.emulator.scheduler import Refusal, Rules, Scheduler


def test_a_request_for_more_than_is_left_is_refused_and_xlarge_costs_double():
    scheduler = Scheduler(Rules(tier="anonymous"))

    assert scheduler.request("task", "visitor", 121, None).reason == "quota-exceeded"
    assert scheduler.request("task", "visitor", 61, "xlarge").reason == "quota-exceeded"
    assert scheduler.request("task", "visitor", 2401, None) == Refusal("illegal-duration", 120, -1)
    assert scheduler.request("task", "visitor", 120, None).granted.is_set()


def test_requests_wait_in_order_for_a_gpu():
    scheduler = Scheduler(Rules(gpus=1))
    first, second, third = (scheduler.request("task", None, 10, None) for _ in range(3))

    scheduler.release(first.token, failed=False)

    assert (second.granted.is_set(), third.granted.is_set()) == (True, False)
    assert not scheduler.release(first.token, failed=False)


def test_the_scheduler_takes_charge_of_no_process_outside_the_app():
    scheduler = Scheduler(Rules())
    lease = scheduler.request("task", None, 10, None)

    assert not scheduler.allow(lease.token, os.getpid())
    assert lease.worker is None


def test_a_plain_spaces_app_meets_cold_starts_pickling_expiry_and_quota():
    output = python(
        """
        import sys, threading, time
        import spaces
        import gradio as gr
        from support.visitor import Visit  # gradio_client's threads can hold an OpenSSL lock at the fork.

        nap = spaces.GPU(duration=2)(lambda seconds: time.sleep(seconds))
        lock = spaces.GPU(duration=2)(lambda: threading.Lock())
        with gr.Blocks() as demo:
            gr.Button().click(nap, gr.Number(), api_name="nap")
            gr.Button().click(lock, api_name="lock")
        url = demo.launch(prevent_thread_lock=True)[1]
        for arguments in [("nap", 0), ("lock",), ("nap", 60), ("nap", 60), ("nap", 0)]:
            began = time.monotonic()
            error = Visit(url, *arguments).seen().get("error")
            print("RESULT", error or ("cold" if time.monotonic() - began >= 0.5 else "warm"))
        demo.close()  # Or the exit can abort, as Gradio is still inside NumPy, summing up the last event.
        """,
        runner=[*EMULATE, "--tier=anonymous", "--quota=9.6", "--cold-start=0.5"],
        **NO_TORCH,
    )

    results = [line[7:] for line in output.splitlines() if line.startswith("RESULT")]
    assert results[:3] == ["cold", "PicklingError", "GPU task aborted"]
    assert results[4].startswith("You have exceeded your ZeroGPU quota (3s requested vs.")


def test_arguments_and_the_exit_status_pass_through():
    app = script("import sys; print(__name__, sys.argv[1:]); sys.exit(7)")

    status, output = run([*EMULATE, app, "--", "--share", "x"], **NO_TORCH)

    assert status == 7 and "__main__ ['--share', 'x']" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "there is no file missing.py"),
        (["--gpus", "1.5", "app.py"], "--gpus: must be a whole number"),
        (["--device", "mps", "app.py"], "--device: invalid choice"),
        (["--quota", "soon", "app.py"], "--quota: must be a number of seconds"),
    ],
)
def test_a_bad_command_line_names_its_fault(arguments, message):
    status, output = run([*EMULATE, *arguments])

    assert status == 2 and message in output


def test_gpus_share_the_real_cards_in_turn():
    rules = Rules(gpus=3, gpu_uuids=(SMALL.uuid, LARGE.uuid))

    assert [rules.uuid_of(gpu) for gpu in range(3)] == [SMALL.uuid, LARGE.uuid, SMALL.uuid]


@pytest.mark.parametrize(
    ("cards", "visible", "torch", "message"),
    [
        (None, "0", None, "NVIDIA's driver cannot be reached"),
        ([SMALL], "", None, "CUDA_VISIBLE_DEVICES hides all 1"),
        ([SMALL], "0", "__version__ = '2.9.1+cpu'\nclass version: cuda = None", "2.9.1+cpu is a CPU build"),
        ([SMALL], "0", "raise OSError('libcudnn.so.9 is missing')", "libcudnn.so.9 is missing"),
    ],
)
def test_device_cuda_is_refused_with_the_cause(machine, cards, visible, torch, message):
    if cards:
        machine.has(*cards)
    if torch:
        Path("torch.py").write_text(torch)  # It comes before the installed build, whichever that is.

    done = machine.run("emulate", "--device=cuda", script("print('ran')"), CUDA_VISIBLE_DEVICES=visible)

    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr


def test_a_folder_that_cannot_hold_packed_weights_is_named(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("ZEROGPU_OFFLOAD_DIR", "file/weights")

    with (
        pytest.raises(offload.NoFolder, match=r"file/weights \(Not a directory\). Set ZEROGPU_OFFLOAD_DIR"),
        offload.safe_variables(),
    ):
        pass


def test_a_client_that_would_still_prune_the_hub_cache_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("ZEROGPU_OFFLOAD_DIR", str(tmp_path))
    monkeypatch.setattr("spaces.config.Config", SimpleNamespace(renamed_prune_pattern="/hub/*"))

    with pytest.raises(SystemExit, match=r"could delete files in /hub/\*, its renamed_prune_pattern"):
        offload.check_client()


@pytest.mark.parametrize("end", ["interrupt", "terminate", "kill", "kill the app", "crash"])
def test_no_process_is_left_however_it_ends(end):
    app = script("""
        import os, pathlib, threading, time
        import spaces

        @spaces.GPU
        def work(forever):
            if forever:
                pathlib.Path("busy").touch()
                time.sleep(600)

        spaces.GPU(lambda: None)()  # Leaves an idle worker.
        threading.Thread(target=work, args=(True,), daemon=True).start()
        while not os.path.exists("crash"):
            time.sleep(0.05)
        os._exit(1)
    """)
    with open("log", "w") as log:
        process = subprocess.Popen(
            [*EMULATE, "--cold-start=0", app], stdout=log, stderr=log, env=environment(**NO_TORCH)
        )
    try:
        eventually(Path("busy").exists, timeout=90)
        family = psutil.Process(process.pid).children(recursive=True)
        (main,) = (member for member in family if member.children())
        assert len(family) == 4  # The reaper, the app and two workers.
        {
            "interrupt": lambda: process.send_signal(signal.SIGINT),
            "terminate": process.terminate,
            "kill": process.kill,
            "kill the app": main.kill,
            "crash": Path("crash").touch,
        }[end]()
        process.wait(30)
        eventually(lambda: not any(alive(member.pid) for member in family))
    finally:
        process.kill()


def test_a_call_at_import_that_is_over_the_quota_is_told_which_option_to_raise():
    source = "import spaces\nspaces.GPU(duration=600)(lambda: None)()"

    status, output = run([*EMULATE, script(source)], **NO_TORCH)

    assert status == 1 and "asked for 900 s, and 300 s of quota are left. Give more with --quota" in output


def write_file(path, text=""):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    return path


@pytest.mark.parametrize("stub", ["app/spaces.py", "app/spaces/__init__.py"])
def test_a_stub_of_spaces_beside_the_app_is_named_and_the_app_does_not_start(stub):
    write_file(stub, "GPU = lambda function: function")

    status, output = run([*EMULATE, write_file("app/app.py", "print('it ran')")], **NO_TORCH)

    assert status == 1 and f"{stub} in place of the installed `spaces` package" in output
    assert "Traceback" not in output and "it ran" not in output


def test_a_whole_copy_of_spaces_beside_the_app_runs_with_a_warning():
    shutil.copytree(Path(importlib.util.find_spec("spaces").origin).parent, "spaces")

    output = python("import spaces\nprint(spaces.GPU(lambda: 6 * 7)(), 'came back')", EMULATE, **NO_TORCH)

    assert "spaces/__init__.py in place of the installed" in output and "42 came back" in output


def test_a_folder_of_data_named_spaces_and_a_stub_in_another_folder_hide_nothing():
    write_file("app/spaces/notes.txt")
    write_file("spaces.py")
    app = write_file("app/app.py", "import spaces\nprint(spaces.GPU(lambda: 6 * 7)(), 'came back')")

    status, output = run([*EMULATE, app], **NO_TORCH)

    assert status == 0 and "42 came back" in output and "in place of the installed" not in output
