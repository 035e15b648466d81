"""`gpu-dash doctor` and `gpu-dash plan`."""

import shutil
from contextlib import closing
from pathlib import Path

import pytest
from support.history import call
from support.machine import LARGE, SEALED, SMALL
from support.processes import ROOT

from gpu_dash.cli.doctor import space
from gpu_dash.history import Store
from gpu_dash.history.rows import Batch

FRONT = "sdk: gradio\nsdk_version: 6.1.0\n"


def torch_with(cuda="12.8", gpus=0, error=None):
    """What the doctor asks of torch. The working folder comes first on the path, so it finds this one."""
    Path("torch.py").write_text(f"""
from types import SimpleNamespace as Names
__version__, version = "2.9.0", Names(cuda={cuda!r})
cuda = Names(is_available=lambda: {gpus > 0}, device_count=lambda: {gpus})
class ones:
    def __init__(self, size, device):
        if {error!r}: raise RuntimeError({error!r})
    __add__ = item = lambda self, *_: self
""")


def findings(machine, **variables):
    status, report = machine.json("doctor", **variables)
    assert all(finding["cure"] for finding in report["findings"]) and report["ok"] == (status == 0)
    return status, "\n".join(f"{finding['level']}: {finding['text']}" for finding in report["findings"])


def test_a_sound_machine_is_described(machine):
    machine.has(SMALL._replace(used_mb=1000), SEALED)
    torch_with(gpus=2)
    done = machine.run("doctor")

    assert done.returncode == 0 and done.stdout.endswith("No problems found.\n")
    for fact in (
        "570.86, up to CUDA 12.8",
        "Small, compute capability 8.5, 9,000 of 10,000 MB free, GPU-aaaa-1111",
        "Sealed, compute capability unknown, memory unknown",
        "2.9.0, CUDA 12.8, GPUs seen: 2",
        "Warning: The memory of cuda:1 (Sealed) cannot be read",
    ):
        assert fact in done.stdout


@pytest.mark.parametrize(
    ("torch", "message"),
    [
        ({"cuda": None}, "is a CPU build"),
        ({"cuda": "13.0"}, "needs CUDA 13.0, and the driver runs 12.8"),
        ({"gpus": 1}, "torch sees 1 of the 2 GPUs"),
        ({"gpus": 2, "error": "no kernel image is available"}, "cannot compute on cuda:1: no kernel image"),
    ],
)
def test_a_torch_that_cannot_use_the_cards_is_a_problem(machine, torch, message):
    machine.has(SMALL, LARGE)
    torch_with(**torch)
    status, text = findings(machine)
    assert status == 1 and message in text


def test_having_no_gpu_is_said_plainly_and_is_no_problem(machine):
    torch_with(cuda=None)
    status, text = findings(machine, GPU_DASH_CUDA_GRAPHS="on")
    assert (
        status == 0 and "note: There is no GPU here" in text and "warning: cuda_graphs does nothing" in text
    )
    machine.has(SMALL)
    assert "CUDA_VISIBLE_DEVICES hides all 1" in findings(machine, CUDA_VISIBLE_DEVICES="7")[1]


def test_settings_that_cannot_work_and_a_spaces_files_are_problems(machine):
    machine.has(SMALL)
    torch_with(gpus=1)
    assert findings(machine, GPU_DASH_DEVICE_ID="1") == (
        1,
        "problem: device_id is 1, but the only visible GPU is 0.",
    )
    Path("README.md").write_text(f"---\n{FRONT}---\n")
    status, text = findings(machine, GPU_DASH_MAX_WAIT_S="soon")
    assert status == 1 and "GPU_DASH_MAX_WAIT_S must be" in text and "app.py, which is not here" in text


@pytest.mark.parametrize(
    ("front", "requirement", "message"),
    [
        ("sdk: docker", "", "only Gradio Spaces"),
        ("sdk: gradio\nsdk_version: 3.50.2", "", "Gradio 4 or later"),
        (FRONT + "python_version: 3.10", "", "YAML reads 3.10 without quotes as 3.1"),
        (FRONT + "python_version: '3.13'", "", "python_version is 3.13"),
        (FRONT + f"short_description: {'x' * 61}", "", "61 characters"),
        (FRONT + "title: a: b", "", "is not YAML"),
        (FRONT, "-e .", "before the Space's files are copied"),
        (FRONT, "Torch == 2.13.0  # new", "torch 2.8 to 2.11"),
        (FRONT, "torch<2.5", "torch 2.8 to 2.11"),
        (FRONT, "torch==2.9.1+cpu", "cannot use a GPU"),
        (FRONT, "torchvision==0.16.0", "torchvision 0.23 to 0.26"),
        (FRONT, "--index-url https://download.pytorch.org/whl/cpu", "cannot use a GPU"),
        (FRONT, "torch=2.8.0", "pip cannot read"),
        *((FRONT, line, "are copied") for line in ("-r base.txt", "a @ file:///x", "wheels/a.whl", "-e lib")),
        (FRONT + "date: 2025-02-30", "gradio>=7", "the one that sdk_version names"),
        (FRONT, "pydantic==2.10.6", "pydantic 2.11 to 2.12"),
        (FRONT, "gradio[mcp]==5.49.1", "the one that sdk_version names"),
    ],
)
def test_what_zerogpu_would_refuse(front, requirement, message):
    Path("README.md").write_bytes(f"\ufeff---\n{front}\n---\nText".replace("\n", "\r\n").encode())
    Path("requirements.txt").write_text(f"numpy\n{requirement}\n", encoding="utf-16")
    Path("app.py").touch()
    (finding,) = space.check(Path())
    assert finding.level == "problem" and message in finding.text


def test_the_demo_and_sound_pins_pass():
    for name in ("README.md", "app.py", "requirements.txt"):
        shutil.copy(ROOT / name, ".")
    (missing,) = space.check(Path())
    assert "requirements.txt does not install it" in missing.text
    Path("gpu_dash").mkdir()
    with open("requirements.txt", "a") as file:
        file.write("torch==2.9.1+cu128\ntorch==2.10.*\ntorch>=2\nspaces>=0.4\ngit+https://h/o/r\n")
        file.write("torch==2.2.2; sys_platform == 'darwin'\n-e git+https://h/o/r#egg=r\n")
        file.write("a @ https://h/a.whl\n")
    assert space.is_space_folder(Path()) and not list(space.check(Path()))


def test_a_plan_from_a_size(machine):
    machine.has(SMALL, LARGE._replace(used_mb=10_000), SEALED)
    status, plan = machine.json("plan", "--memory-mb", "2000")

    assert (status, plan["max_concurrent"]) == (0, 4)
    assert plan["functions"][0]["at_once"] == {"cuda:0": 4, "cuda:1": 12, "cuda:2": None}
    assert machine.json("plan", "--memory-mb", 2000, GPU_DASH_MAX_MEMORY_GB="4")[1]["max_concurrent"] == 2
    assert not Path("home").exists()
    done = machine.run("plan", "--memory-mb", "12GB")
    assert done.returncode == 1 and "cuda:0, has no room for one call" in done.stdout


def test_a_plan_from_measured_peaks_counts_the_weights_and_no_lower_bound(machine):
    machine.has(SMALL, LARGE)
    assert "Or give --memory-mb" in machine.run("plan").stdout
    peaks = [("draw", 1000, {}), ("draw", 1500, {}), ("chat", 500, {}), ("chat", 9, {"memory_shared": True})]
    peaks += [("ram", 9000, {"device": "cpu"}), ("job: x.py", 9000, {}), ("draw", 9000, {"outcome": "error"})]
    calls = [
        call(n, function=name, peak_memory_mb=mb, **{"device": "cuda:0"} | more)._replace(loaded_mb=4000)
        for n, (name, mb, more) in enumerate(peaks)
    ]
    with closing(Store(Path("home/history.sqlite3"))) as store:
        store.add(Batch(calls))
    done = machine.run("plan")

    rows = [line.split() for line in done.stdout.splitlines()]
    assert ["chat", "500", "9", "32+"] in rows and ["draw", "1,500", "3", "20"] in rows
    assert (
        done.returncode == 0
        and "max_concurrent = 3\n" in done.stdout
        and "4,000 MB of weights" in done.stdout
    )


def test_with_no_gpu_there_is_no_plan(machine):
    status, plan = machine.json("plan", "--memory-mb", 100)
    assert (status, plan["max_concurrent"]) == (1, None) and "There is no GPU here" in plan["problems"][0]
