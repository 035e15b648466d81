"""`gpu-dash jobs`, on stand-in cards."""

import json
import os
import signal
import time
from pathlib import Path

import pytest
from support.machine import LARGE, SEALED, SMALL
from support.processes import alive
from support.waiting import eventually

from gpu_dash.jobs.job_files import JobFiles
from gpu_dash.jobs.scripts import Header, read_header

FOLDER = Path("jobs")
UNTIL_GO = "while [ ! -e go ]; do sleep 0.05; done"


@pytest.fixture(autouse=True)
def folder(own_settings):
    FOLDER.mkdir()
    yield
    Path("go").touch()


def drop(name, header="", body="", age_s=0):
    """It notes in `ran` that it has run, and where."""
    path = FOLDER / name
    path.write_text(f"# gpu-dash: {header}\necho {path.stem} $CUDA_VISIBLE_DEVICES >> ran\n{body}\n")
    os.utime(path, (time.time() - age_s,) * 2)


def ran():
    return [line.split() for line in Path("ran").read_text().splitlines()] if Path("ran").exists() else []


def names():
    return [name for name, _ in ran()]


def scripts_in(name):
    return sorted(path.name for path in (FOLDER / name).glob("*") if path.suffix != ".log")


def log(path):
    return (FOLDER / f"{path}.log").read_text()


def test_scripts_run_by_priority_then_age_and_end_in_done_or_failed_with_a_log_and_a_record(machine):
    machine.has(SMALL, SEALED)
    drop("new.sh", body="echo out; echo err >&2; exit 3", age_s=10)
    drop("old.sh", age_s=9999)
    drop("urgent.sh", "priority=high")
    (FOLDER / "last one.py").write_text("# gpu-dash: priority=low\nprint('from', 'Python')")
    (FOLDER / "notes.txt").write_text("no script")
    done = machine.run("jobs", FOLDER, "--once")

    assert (done.returncode, done.stdout) == (1, "")
    assert ran() == [[name, SMALL.uuid] for name in ("urgent", "old", "new")]
    assert (scripts_in("done"), scripts_in("failed"), scripts_in("running")) == (
        ["last one.py", "old.sh", "urgent.sh"],
        ["new.sh"],
        [],
    )
    assert "out\nerr\n" in log("failed/new.sh") and "status 3" in log("failed/new.sh")
    assert "from Python" in log("done/last one.py") and (FOLDER / "notes.txt").exists()
    records = map(json.loads, machine.run("export", "--format=jsonl").stdout.splitlines())
    assert {(r["function"], r["outcome"], r["device"]) for r in records} >= {
        ("job: old.sh", "ok", "cuda:0"),
        ("job: new.sh", "error", "cuda:0"),
    }


def test_jobs_share_a_card_as_far_as_their_memory_allows_and_a_small_one_cannot_slip_past(machine):
    machine.has(SMALL, LARGE)
    for age_s, (name, memory) in enumerate([("d", 100), ("c", 3000), ("b", 3000), ("a", 3000)]):
        drop(f"{name}.sh", f"memory_mb={memory}", UNTIL_GO, age_s)
    runner = machine.start("jobs", FOLDER, "--once", "--gpus", "GPU-aa")
    eventually(lambda: "d.sh waits" in runner.said() and len(ran()) == 2, timeout=60)
    assert sorted(ran()) == [["a", SMALL.uuid], ["b", SMALL.uuid]]
    assert machine.run(
        "run", "--memory-mb", 2501, "--wait=0", "--", "true", CUDA_VISIBLE_DEVICES="0"
    ).returncode

    Path("go").touch()
    assert runner.wait(60) == 0 and len(scripts_in("done")) == 4


def test_jobs_that_cannot_run_or_run_too_long_fail_with_the_reason(machine):
    machine.has(SMALL)
    drop("large.sh", "memory_mb=11GB")
    drop("typo.sh", "memroy_mb=1GB")
    drop("slow.sh", "time_limit=3 memory_mb=9", "sleep 60 & echo $! > child; wait")
    drop("killed.sh", "memory_mb=9", "kill -9 $$")
    (FOLDER / "failed").mkdir()
    (FOLDER / "failed/typo.sh").write_text("an earlier job")

    assert machine.run("jobs", FOLDER, "--once").returncode == 1
    assert sorted(names()) == ["killed", "slow"] and not alive(int(Path("child").read_text()))
    assert "largest GPU has 10,000 MB" in log("failed/large.sh") and "Did you mean memory_mb?" in log(
        "failed/typo.2.sh"
    )
    assert " 3 s time limit" in log("failed/slow.sh") and "Killed" in log("failed/killed.sh")
    assert (FOLDER / "failed/typo.sh").read_text() == "an earlier job"


def test_a_half_written_script_is_not_started(machine):
    machine.has(SMALL)
    (FOLDER / "empty.sh").touch()
    drop("upload.sh.part")
    with (FOLDER / "half.sh").open("w") as half:
        print("echo first half >> ran", file=half, flush=True)
        drop("whole.sh")
        runner = machine.start("jobs", FOLDER)
        eventually(lambda: scripts_in("done") == ["whole.sh"], timeout=60)
        assert (FOLDER / "half.sh").exists()
        print("echo second half >> ran", file=half)
    eventually(lambda: len(scripts_in("done")) == 2)

    assert names() == ["whole", "first", "second"] and runner.poll() is None


def test_after_a_crash_no_job_is_lost_or_run_twice(machine):
    machine.has(SMALL)
    for name in ("survivor", "victim"):
        drop(f"{name}.sh", "memory_mb=4000", f"echo $$ > {name}; {UNTIL_GO}", age_s=9)
    drop("waiter.sh", "memory_mb=6000")
    first = machine.start("jobs", FOLDER)
    victim = eventually(
        lambda: (note := JobFiles(FOLDER, "victim.sh").read_info()) and note.script and note, timeout=60
    )
    eventually(lambda: len(ran()) == 2)
    assert "already running" in machine.run("jobs", FOLDER).stderr
    first.kill()
    os.kill(victim.supervisor.pid, signal.SIGKILL)
    eventually(lambda: not victim.supervisor.alive())
    drop("taken.sh")
    JobFiles.take(FOLDER / "taken.sh")  # It crashed just as it took this one.
    (FOLDER / "running/stray").mkdir()

    second = machine.start("jobs", FOLDER, "--once")
    eventually(lambda: "waiter.sh waits" in second.said(), timeout=60)
    assert scripts_in("failed") == ["taken.sh", "victim.sh"] and not victim.script.alive()
    Path("go").touch()
    assert second.wait(60) == 1
    assert sorted(names()) == ["survivor", "victim", "waiter"] and scripts_in("done") == [
        "survivor.sh",
        "waiter.sh",
    ]
    assert "not run again" in log("failed/victim.sh")


def test_a_job_cannot_import_another_and_keeps_what_it_writes_beside_itself(machine, monkeypatch):
    machine.has(SMALL)
    monkeypatch.chdir(FOLDER)
    for name in ("colorsys", "wave"):
        body = (
            "import colorsys, time; time.sleep(0.5); open(__file__ + '.out', 'w')" if name == "wave" else ""
        )
        Path(f"{name}.py").write_text(
            f"# gpu-dash: memory_mb=9\nprint('{name} ran')\n{body or 'import time; time.sleep(1)'}"
        )
    Path("../real").write_text("#!/bin/sh\necho linked")
    Path("link").symlink_to("../real")

    assert machine.run("jobs", ".", "--once").returncode == 0
    assert (
        "colorsys" not in Path("done/wave.py.log").read_text()
        and Path("done/wave.py.files/wave.py.out").exists()
    )
    assert "linked" in Path("done/link.log").read_text() and not os.listdir("running")


def test_a_signal_stops_the_running_jobs_and_leaves_the_waiting_ones(machine):
    machine.has(SMALL)
    drop("first.sh", body=UNTIL_GO, age_s=9)
    drop("second.sh")
    runner = machine.start("jobs", FOLDER)
    eventually(ran, timeout=60)
    runner.terminate()

    assert runner.wait(30) == 143
    assert scripts_in("failed") == ["first.sh"] and (FOLDER / "second.sh").exists()


def test_an_idle_card_is_held_for_the_next_job(machine):
    machine.has(SMALL)
    drop("first.sh", "memory_mb=100")
    runner, ask = (
        machine.start("jobs", FOLDER, "--hold", "1m"),
        ["run", "--memory-mb", 9, "--wait=0", "--", "true"],
    )
    eventually(lambda: "first.sh is done" in runner.said(), timeout=60)
    assert machine.run(*ask).returncode == 125

    drop("second.sh", "memory_mb=9000", UNTIL_GO)
    eventually(lambda: len(ran()) == 2)
    runner.kill()
    runner.wait()
    assert machine.run(*ask).returncode == 125
    Path("go").touch()
    eventually(lambda: machine.run(*ask).returncode == 0)


def drop_executable(name, content):
    (FOLDER / name).write_bytes(content)
    (FOLDER / name).chmod(0o755)


def test_scripts_with_windows_line_ends_run_and_are_kept_as_they_were(machine):
    machine.has(SMALL)
    shell = b"# gpu-dash: memory_mb=9\r\nif true; then\r\n  echo ran\r\nfi\r\n"
    files = {
        "plain.sh": shell,
        "strict": b"#!/usr/bin/env bash\r\nset -e\r\n" + shell,
        "train.py": b"#!/usr/bin/env python3\r\n# gpu-dash: memory_mb=9\r\nprint('ran')\r\n",
    }
    for name, content in files.items():
        drop_executable(name, content)

    assert machine.run("jobs", FOLDER, "--once").returncode == 0
    assert {name: (FOLDER / "done" / name).read_bytes() for name in scripts_in("done")} == files
    assert all(b"\nran\n" in (FOLDER / f"done/{name}.log").read_bytes() for name in files)


def test_scripts_with_the_longest_names_run_under_shorter_ones(machine):
    machine.has(SMALL)
    long_names = ["a" * 252 + ".sh", "a" * 251 + "b.sh", "é" * 126 + ".sh", "a." + "x" * 253]
    for number, name in enumerate(long_names):
        body = f"#!/bin/sh\n# gpu-dash: memory_mb=9\necho {number} card >> ran\ntouch $0.out\n"
        drop_executable(name, body.encode())

    assert machine.run("jobs", FOLDER, "--once").returncode == 0
    assert sorted(names()) == list("0123") and not os.listdir(FOLDER / "running")
    assert len(list(FOLDER.glob("done/*.log"))) == len(list(FOLDER.glob("done/*.files/*.out"))) == 4
    records = map(json.loads, machine.run("export", "--format=jsonl").stdout.splitlines())
    assert {record["function"] for record in records} == {f"job: {name}" for name in long_names}


def test_a_file_with_the_name_of_a_folder_of_ours_is_renamed_and_misfiles_no_job(machine):
    machine.has(SMALL)
    drop("good.sh")
    for name in ("done", "running"):
        drop_executable(name, f"#!/bin/sh\n# gpu-dash: priority=low\necho {name} card >> ran\n".encode())
    (FOLDER / "failed").write_text("notes")
    done = machine.run("jobs", FOLDER, "--once")

    assert done.returncode == 0 and "done is renamed to done.2" in done.stderr
    assert scripts_in("done") == ["done.2", "good.sh", "running.2"]
    assert sorted(names()) == ["done", "good", "running"] and (FOLDER / "failed.2").read_text() == "notes"


def test_a_script_that_cannot_be_moved_or_started_is_refused_alone(machine):
    machine.has(SMALL)
    deep = FOLDER.absolute()
    while len(str(deep)) < 3700:
        deep /= "d" * 100
    deep.mkdir(parents=True)
    (unmovable := deep / ("a" * 200 + ".sh")).write_text("true")  # Its path in running/ is too long.
    (deep / "binary").write_bytes(b"#!/bin/\0sh\n")
    (deep / "good.sh").write_text("true")
    done = machine.run("jobs", deep, "--once")

    assert done.returncode == 1 and done.stderr.count("cannot be moved to running/: File name too long") == 1
    assert unmovable.exists() and (deep / "done/good.sh").exists() and not os.listdir(deep / "running")
    assert "could not be started: embedded null byte" in (deep / "failed/binary.log").read_text()


def test_it_says_what_keeps_it_from_starting(machine):
    drop("job.sh")
    assert "There is no GPU here" in machine.run("jobs", FOLDER).stderr
    machine.has(SMALL)
    assert "no folder" in machine.run("jobs", "typo").stderr
    done = machine.run("jobs", FOLDER, "--gpus", "0,3")
    assert done.returncode == 1 and "'3' does not name one GPU" in done.stderr and not ran()


@pytest.mark.parametrize(
    "text",
    [
        "#!/bin/sh\n# gpu-dash: memory_mb=4096 priority=high time_limit=120\n",
        "\ufeff#GPU_DASH : Memory-MB = 4 GB, priority='HIGH';\r\n#\r\n## gpu-dash: time_limit=2m\r\n",
        "# gpu-dash runs this.\n# gpu-dash memory_mb=4G priority=high time_limit=120s  # A remark.\n",
        "# gpu-dash: ignore[torch-compile] as mode=fast needs it\n# gpu-dash: ignore\n"
        "# gpu-dash: memory_mb=4G priority=high time_limit=120\n",
    ],
)
def test_a_header_is_read_as_people_write_it(text):
    Path("job").write_bytes(text.encode())
    assert read_header(Path("job")) == Header(4096, "high", 120)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("4GB", "key=value"),
        ("memory_mb=1,5GB", "number of MB"),
        ("time_limit=", "seconds"),
        ("ignore=1", "has ignore"),
    ],
)
def test_a_bad_header_names_the_cause(header, message):
    drop("job.sh", header)
    with pytest.raises(ValueError, match=message):
        read_header(FOLDER / "job.sh")
