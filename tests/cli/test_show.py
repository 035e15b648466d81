"""`gpu-dash show` prints all that is known about one stored call."""

import dataclasses
import shutil
from contextlib import suppress

import pytest
from support.history import call, copy_format_1_store
from support.profiles import command, current_profiler, spend
from support.waiting import eventually
from support.work import fill

from gpu_dash import CallRecord, GPUResourceManager, Settings, cli, zerogpu_decorator
from gpu_dash.dashboard import address
from gpu_dash.history.rows import Batch


@pytest.fixture
def failed(clock, tmp_path):
    """The record of a failed call with every kind of detail, which has reached the archive too."""
    clock.stop()
    keeps_all = Settings(store_inputs="failed", store_error_text=True, archive_dir=tmp_path / "bucket")
    manager = GPUResourceManager(False, settings=keeps_all)

    @zerogpu_decorator(memory_mb=500, manager=manager, name="draw")
    def draw(prompt, width, gpu_context):
        print("drawing", prompt)
        spend(1)
        with gpu_context.phase("upscaling"):
            held = fill(60)
            eventually(lambda: (current_profiler()._status.used_mb or 0) > 50)
            spend(3)
        raise ValueError(f"{len(held)} bytes \a")

    with suppress(ValueError):
        draw("a \x1b]0;cat", 100)
    manager._engine.history.save()
    return manager.recent_calls()[0]


def test_the_json_has_the_record_and_its_detail(failed, capsys):
    status, shown = command(capsys, "show", failed.id, "--json")

    assert status == 0 and shown["call"] == dataclasses.asdict(failed) and "check=" in shown["cure"]
    assert shown["phases"] == [{"name": "upscaling", "seconds": pytest.approx(3)}]
    first, second = shown["time_by_line"][:2]
    assert (first["file"], first["source"], round(first["seconds"])) == (__file__, "spend(3)", 3)
    assert (first["line"] - second["line"], round(second["seconds"])) == (4, 1)
    assert shown["memory_by_line"] == [] and 50 < max(point["mb"] for point in shown["memory_curve"]) < 100
    assert shown["inputs"] == {"len(prompt)": 9, "prompt": "a \x1b]0;cat", "width": 100}
    assert shown["output"].startswith("drawing a ")


def test_the_text_cannot_control_the_terminal_and_comes_from_the_archive_alone(failed, capsys, tmp_path):
    shutil.rmtree(tmp_path / "home")
    toast = f"This request failed. (call {failed.id[:8].upper()})"
    status, text = command(capsys, "show", toast, "--archive", "bucket")

    assert status == 0 and text.startswith("draw: error\n") and "\x1b" not in text and "\a" not in text
    for part in (
        "3.00 s  upscaling",
        "test_show.py:",
        "of 500 MB",
        "width = 100",
        "drawing a",
        f"gpu-dash replay {failed.id} --archive bucket",
    ):
        assert part in text


def test_an_unknown_or_ambiguous_id_is_named(manager, capsys):
    manager._engine.history.store().add(Batch([call("abc1"), call("abc2")]))
    for typed, message in (
        ("abc", "several calls begin with 'abc'"),
        ("f00", "No stored call"),
        (" ", "No stored"),
    ):
        status, text = command(capsys, "show", typed)
        assert status == 1 and message in text


def test_every_call_of_the_first_release_can_be_shown(tmp_path, capsys):
    for stored in copy_format_1_store(tmp_path / "home/history.sqlite3")[::3]:
        status, shown = command(capsys, "show", stored["id"], "--json")
        assert (status, shown["time_by_line"], shown["call"]["cause"]) == (0, [], None)
        assert set(shown["call"]) == {field.name for field in dataclasses.fields(CallRecord)}
        assert command(capsys, "show", stored["id"])[1].startswith(stored["function"])


def test_a_later_run_on_the_emulator_is_pointed_out(failed, capsys):
    assert "--emulated" not in command(capsys, "show", failed.id)[1]
    address.write(Settings(), emulated=True, url="http://emulated.invalid")
    status, printed = command(capsys, "show", failed.id)
    assert status == 0 and "last ran on the emulator" in printed


def test_a_command_in_a_deleted_folder_says_so(tmp_path, monkeypatch, capsys):
    (folder := tmp_path / "gone").mkdir()
    monkeypatch.chdir(folder)
    folder.rmdir()

    with pytest.raises(SystemExit):
        cli.main(["deploys"])

    assert "The current folder has been deleted" in capsys.readouterr().err
