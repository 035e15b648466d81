"""The lines that keep a change after a restart, pasted into a real file and a real shell."""

import os
import subprocess
from pathlib import Path

import pytest

from gpu_dash import GPUResourceManager, Settings
from gpu_dash.config.paste import lines_for
from gpu_dash.runtime.live_settings import apply_edits

FILE = Path("gpu_dash.toml")
ODD_NAMES = ['it\'s "x"', "a b $HOME `id` $(id) !! \\", "Model.run", "<é> #=", "time_limit"]
FILES = {
    "none": None,
    "other key": "max_waiting = 3\n",
    "no last newline": "max_waiting = 3  # few",
    "same keys": "Max-Wait-S = 1m\nlow_memory_mb = 1GB\n",
    "in a table": "low_memory_mb = 900\n[functions.render]\ntime_limit = 5\npriority = low\n",
    "nested table": "[Functions.Model.run]\ntime_limit = 5\n[Functions.RENDER]\ntime_limit = 6\n",
    "inline table": "functions = {render = {time_limit = 5}}\n",
    "pasted before": "max_wait_s = 1\n[[changes]]\nmax_wait_s = 2\nfunctions.render.time_limit = 8\n",
}
EDITS = {
    "values": {"max_wait_s": "2m", "high_time_limit_s": "inf", "mixed_precision": "bf16"},
    "tiny": {"batch_size_factor": 1e-7, "stop_on_disconnect": "on"},
    "resets": {"max_wait_s": "", "low_memory_mb": "", "max_concurrent": "2"},
    "limit": {"functions": {"render": {"time_limit": "30", "in_verdict": "no", "duration": "auto"}}},
    "limit reset": {"max_concurrent": 1, "functions": {"render": {"time_limit": "", "priority": ""}}},
    "odd names": {"functions": {name: {"time_limit": 1.5} for name in ODD_NAMES}},
}


def changed(*edits):
    engine = GPUResourceManager(False)._engine
    for each in edits:
        apply_edits(engine, each)
    return engine


def paste(lines):
    with FILE.open("a", encoding="utf-8") as file:
        file.write(lines.file)


@pytest.fixture(params=FILES.values(), ids=FILES)
def file(request):
    if request.param is not None:
        FILE.write_text(request.param)


@pytest.mark.parametrize("edits", EDITS.values(), ids=EDITS)
def test_the_file_lines_work_at_the_end_of_any_file(file, edits):
    engine = changed(edits)
    paste(lines_for(engine.settings))
    assert Settings() == engine.settings


def test_lines_can_be_pasted_after_each_change_even_one_that_undoes_another(file):
    engine = changed()
    for edits in [*EDITS.values(), *reversed(EDITS.values()), {"max_concurrent": ""}]:
        apply_edits(engine, edits)
        paste(lines_for(engine.settings))
        assert Settings() == engine.settings


def test_the_shell_lines_work_in_bash_and_the_variables_in_a_form(file, monkeypatch):
    for edits in EDITS.values():
        engine = changed(edits)
        lines = lines_for(engine.settings)
        # An interactive shell, as when pasting, also expands "!".
        shell = subprocess.run(
            ["bash", "--norc", "-i"],
            input=f"{lines.shell}env -0\n".encode(),
            capture_output=True,
            env={"PATH": os.environ["PATH"], "HISTFILE": os.devnull, "LC_ALL": "C.UTF-8"},
            start_new_session=True,
        )
        exported = [pair.partition("=")[::2] for pair in shell.stdout.decode().split("\0")]
        assert sorted(pair for pair in exported if pair[0].startswith("GPU_DASH_")) == sorted(lines.variables)
        with monkeypatch.context() as patch:
            for name, value in lines.variables:
                patch.setenv(name, value)
            assert Settings() == engine.settings


def test_the_lines_hold_only_the_changes_and_use_a_block_only_if_they_must(monkeypatch):
    monkeypatch.setenv("GPU_DASH_TOKEN", "sesame")
    FILE.write_text("max_waiting = 3\n")
    assert lines_for(changed({"max_waiting": "3", "max_wait_s": "", "functions": {}}).settings) is None

    lines = lines_for(
        changed({"max_wait_s": "2m", "max_waiting": 3, "functions": {"f": {"memory_mb": 9}}}).settings
    )
    assert lines[:2] == ("max_wait_s = 120\n[functions.f]\nmemory_mb = 9\n", "")
    assert (
        lines.shell == "export GPU_DASH_MAX_WAIT_S=120\nexport GPU_DASH_FUNCTIONS='{f = {memory_mb = 9}}'\n"
    )

    FILE.write_text("[functions.f]\ntime_limit = 5\nmemory_mb = 5\n")
    lines = lines_for(changed({"functions": {"f": {"memory_mb": 9}}}).settings)
    assert lines.file == "[[changes]]\nfunctions.f.memory_mb = 9\n"


def test_the_note_says_what_would_still_win_over_the_file(monkeypatch):
    FILE.write_text("[functions.ignored]\ntime_limit = 1\n")
    monkeypatch.setenv("GPU_DASH_FUNCTIONS", "{f = {time_limit = 5}}")
    engine = changed({"functions": {"g": {"time_limit": 6}}})
    assert "The variable GPU_DASH_FUNCTIONS wins over the file" in lines_for(engine.settings).file_note
    paste(lines_for(engine.settings))
    monkeypatch.delenv("GPU_DASH_FUNCTIONS")
    assert Settings() == engine.settings

    manager = GPUResourceManager(False, max_concurrent=1)
    manager.update_settings(max_concurrent=2)
    assert "passes max_concurrent as an argument" in lines_for(manager._engine.settings).file_note


def test_a_file_that_has_since_been_broken_is_reported_without_its_secret():
    engine = changed({"max_wait_s": 1})
    FILE.write_text("token = ['sesame'")
    note = lines_for(engine.settings).file_note
    assert note.startswith("Repair the file first") and "sesame" not in note
