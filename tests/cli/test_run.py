"""`gpu-dash run`, and the claims that keep two commands from counting on the same free memory."""

import os
import signal
import sys
from pathlib import Path

import pytest
from support.machine import LARGE, SEALED, SLICE, SMALL
from support.waiting import eventually

from gpu_dash import Settings
from gpu_dash.scheduling.claims import Claims

SHOW = ["--", "sh", "-c", 'echo "[$CUDA_VISIBLE_DEVICES]"']


def sleeper(machine, memory_mb, **variables):
    return machine.start("run", "--memory-mb", memory_mb, "--", "sleep", 60, **variables)


def at_once(machine, memory_mb):
    return machine.run("run", "--memory-mb", memory_mb, "--wait", 0, *SHOW).returncode


def test_the_command_gets_the_roomiest_card_by_uuid_and_keeps_its_output_and_status(machine):
    machine.has(SMALL, LARGE, SEALED, SLICE)
    done = machine.run(
        "run", "--memory-mb", "4GB", *SHOW[:-1], f"{SHOW[-1]} $1 $2; exit 7", "-", "--", "--wait"
    )

    assert (done.returncode, done.stdout) == (7, f"[{LARGE.uuid}] -- --wait\n")
    assert done.stderr == f"gpu-dash: Running on cuda:1 (Large, {LARGE.uuid}).\n"
    assert (
        machine.run("run", "--memory-mb", 9, *SHOW, CUDA_VISIBLE_DEVICES=SLICE.uuid).stdout
        == f"[{SLICE.uuid}]\n"
    )


def test_signals_reach_it_and_none_is_left_ignored(machine):
    machine.has(SMALL)
    trapping = "trap 'exit 42' USR1; grep SigIgn /proc/$$/status; while :; do sleep 0.02; done"
    process = machine.start("run", "--memory-mb", 9, "--", "sh", "-c", trapping)
    ignored = eventually(lambda: process.said().partition("SigIgn:")[2].strip())
    process.send_signal(signal.SIGUSR1)

    assert process.wait(30) == 42
    assert not int(ignored, 16) >> (signal.SIGPIPE - 1) & 1


def test_it_waits_for_room_and_can_be_interrupted(machine):
    machine.has(SMALL._replace(used_mb=8000))
    patient, hasty = (machine.start("run", "--memory-mb", 4000, *SHOW) for _ in range(2))
    eventually(
        lambda: all("Waiting for 4,000 MB: cuda:0 has room for 500 MB" in p.said() for p in (patient, hasty))
    )
    hasty.send_signal(signal.SIGINT)
    assert hasty.wait(30) == 130 and "Traceback" not in hasty.said()

    machine.has(SMALL)
    assert patient.wait(30) == 0 and f"[{SMALL.uuid}]" in patient.said()


@pytest.mark.parametrize(
    ("cards", "message"),
    [
        (None, "There is no GPU here: NVIDIA's driver cannot be reached"),
        ([SEALED], "NVML cannot read the memory"),
        ([SLICE._replace(uuid="GPU-e")], "the largest GPU has 5,000 MB"),
        ([SMALL._replace(total_mb=6100, used_mb=300)], "the largest GPU has 5,800 MB"),
        ([SMALL._replace(used_mb=9000)], "No GPU had room for 6,000 MB"),
    ],
)
def test_with_no_card_to_be_had_it_says_why_and_runs_on_the_cpu_only_if_asked(machine, cards, message):
    if cards:
        machine.has(*cards)
    refused, fallen = (
        machine.run("run", "--memory-mb", 6000, flag, *SHOW) for flag in ("--wait=0", "--cpu-fallback")
    )

    assert (refused.returncode, refused.stdout) == (125, "") and message in refused.stderr
    assert (fallen.returncode, fallen.stdout) == (0, "[]\n") and message in fallen.stderr


def test_a_command_that_cannot_run_fails_before_any_wait(machine):
    Path("plain").touch()
    assert [
        machine.run("run", "--memory-mb", 9, "--", name).returncode for name in ("nosuch", "./plain")
    ] == [127, 126]


def test_a_script_with_no_first_line_is_run_by_the_shell(machine):
    Path("plain").write_text("echo $1")
    Path("plain").chmod(0o755)
    assert machine.run("run", "--memory-mb", 9, "--cpu-fallback", "--", "./plain", "ran").stdout == "ran\n"


def test_commands_launched_together_do_not_claim_the_same_memory_and_a_dead_one_holds_no_claim(machine):
    machine.has(SMALL, SMALL._replace(uuid="GPU-aaaa-2222"))
    started = [sleeper(machine, 6000) for _ in range(3)]
    eventually(lambda: all(process.said() for process in started), timeout=60)
    first, second, third = sorted(started, key=lambda process: process.said())
    assert ("on cuda:0" in first.said(), "on cuda:1" in second.said(), "Waiting" in third.said()) == (
        True,
    ) * 3

    second.kill()  # And left a zombie.
    eventually(lambda: "on cuda:1" in third.said())


def test_a_claim_ends_with_the_freeze_period_and_shrinks_as_it_is_allocated(machine):
    machine.has(SMALL)
    thawed = sleeper(machine, 6000, GPU_DASH_CLAIM_FREEZE_S="0")
    eventually(thawed.said)
    frozen = sleeper(machine, 6000)
    assert "Running on" in eventually(frozen.said)

    machine.has(SMALL._replace(used_mb=6000, pid=frozen.pid, process_mb=6000))
    assert [at_once(machine, 2500), at_once(machine, 2501)] == [0, 125]


def test_a_program_that_it_runs_is_not_barred_by_its_own_claim_or_by_device_id(machine):
    machine.has(SMALL, LARGE)
    program = """
import sys; sys.modules["torch"] = None
from gpu_dash import get_gpu_manager
with get_gpu_manager().acquire_resources(memory_required=30_000) as context:
    print(context.device, get_gpu_manager().get_device_string())
"""
    done = machine.run(
        "run", "--memory-mb", 30_000, "--", sys.executable, "-c", program, GPU_DASH_DEVICE_ID="1"
    )
    assert done.stdout == "cuda:0 cuda:0\n"


def test_damaged_claims_are_dropped_and_a_folder_that_cannot_be_used_is_named(machine, tmp_path):
    machine.has(SMALL)
    (folder := Claims(Settings()).folder).mkdir(parents=True)
    for number, text in enumerate(["", "[]", '{"owner": null, "user": 3}', '{"name": "x']):
        (folder / f"{number}.json").write_text(text)
    assert at_once(machine, 9000) == 0 and len(list(folder.glob("*.json"))) == 1

    (tmp_path / "file").touch()
    assert (
        "GPU_DASH_HOME"
        in machine.run("run", "--memory-mb", 9, *SHOW, GPU_DASH_HOME=str(tmp_path / "file")).stderr
    )


def test_default_homes_share_their_claims(monkeypatch, tmp_path):
    monkeypatch.delenv("GPU_DASH_HOME")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    here = Claims(Settings()).folder
    os.mkdir("other")
    monkeypatch.chdir("other")
    assert Claims(Settings()).folder == here
