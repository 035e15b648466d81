"""No signal goes to a process that has been reaped, or to an id under 2."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.machine import SMALL
from support.processes import NO_TORCH, alive, environment
from support.waiting import eventually

from gpu_dash import Settings
from gpu_dash.emulator import supervisor as emulator
from gpu_dash.jobs import supervisor
from gpu_dash.jobs.job_files import JobFiles, RunningInfo
from gpu_dash.jobs.scheduler import JobScheduler
from gpu_dash.runners.workers import signalling
from gpu_dash.runners.workers.fork import Fork
from gpu_dash.scheduling.claims import Process
from gpu_dash.scheduling.gpu_picker import GPUPicker


@pytest.fixture
def recorded(monkeypatch):
    """Gives the ids that were signalled. No signal is really sent."""
    ids = []
    for name in ("kill", "killpg"):
        monkeypatch.setattr(os, name, lambda pid, number: ids.append(pid) if number else None)
    return ids


@pytest.fixture
def misdirected(monkeypatch):
    """Gives the ids that were signalled though no such process existed. Other signals are sent."""
    ids = []

    def checked(send):
        def stand_in(pid, number):
            if pid > 1 and Path(f"/proc/{pid}").exists():
                send(pid, number)
            else:
                ids.append(pid)

        return stand_in

    for name in ("kill", "killpg"):
        monkeypatch.setattr(os, name, checked(getattr(os, name)))
    return ids


def take_job(source):
    Path("job.sh").write_text(source)
    return JobFiles.take(Path("job.sh").absolute())


def test_ids_under_two_are_never_signalled(recorded):
    for pid in (-5, -1, 0, 1, 2):
        signalling.signal_process(pid, signal.SIGCONT)
        signalling.signal_group(pid, signal.SIGCONT)

    assert recorded == [2, 2]


@pytest.mark.parametrize("role", ["supervisor", "script"])
def test_a_jobs_file_that_names_process_one_fails_its_job_and_signals_nothing(machine, recorded, role):
    machine.has(SMALL)
    machine.manager()
    job = take_job("true")
    job.write_info(
        RunningInfo(Process(2**22 + 1, 0), SMALL.uuid, None, 0)._replace(**{role: Process.from_pid(1)})
    )
    runner = JobScheduler(job.folder, GPUPicker(Settings()), Settings(), 0, print)

    runner.take_over()
    runner.stop_all()

    assert recorded == [] and job.state() == "failed"


def test_what_a_job_leaves_running_is_killed_before_the_job_is_reaped(misdirected):
    end = supervisor._run(take_job("sleep 30 & echo $! > child; exit 3"), 60, [])

    assert end.error_type == "exit status 3" and misdirected == []
    eventually(lambda: not alive(int(Path("child").read_text())))


@pytest.mark.parametrize("has_waitid", [True, False])
def test_what_a_worker_leaves_running_is_killed_before_it_is_reaped(misdirected, monkeypatch, has_waitid):
    if not has_waitid:
        monkeypatch.delattr(os, "waitid")

    def serve(channel):
        channel.send(0, b"%d" % subprocess.Popen(["sleep", "30"]).pid)
        channel.receive()
        os._exit(3)

    worker = Fork(serve)
    child = int(worker.receive()[1])
    worker.send(b"exit")
    eventually(lambda: not alive(child))

    assert worker.kill_and_wait() == 3 and misdirected == []


def test_a_worker_that_the_app_has_reaped_is_not_signalled(misdirected):
    earlier = signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel now reaps each child as it exits.
    try:
        worker = Fork(lambda channel: None)
        eventually(lambda: not Path(f"/proc/{worker.pid}").exists())
        worker.kill_and_wait()
    finally:
        signal.signal(signal.SIGCHLD, earlier)

    assert misdirected == []


@pytest.mark.parametrize(("told", "signalled"), [("0", []), ("1", []), ("2", [2])])
def test_the_emulators_reaper_signals_no_id_under_two(recorded, monkeypatch, told, signalled):
    Path("told").write_text(told)
    with open("told") as file:
        monkeypatch.setattr(sys, "stdin", file)
        exec(emulator._REAPER, {})

    assert recorded == signalled


def test_the_emulator_signals_its_app_only_before_it_is_reaped():
    Path("app.py").write_text("raise SystemExit(3)")
    record = (
        "import os\n"
        "os.killpg = lambda pid, _: print(os.path.exists(f'/proc/{pid}'), file=open('signalled', 'a'))\n"
    )
    source = (
        f"{record}from gpu_dash import cli\n"
        "from gpu_dash.emulator import supervisor\n"
        f"supervisor._REAPER = {record!r} + supervisor._REAPER\n"
        "raise SystemExit(cli.main(['emulate', 'app.py']))"
    )

    assert subprocess.call([sys.executable, "-c", source], env=environment(**NO_TORCH), timeout=150) == 3
    assert Path("signalled").read_text() == "True\n"
