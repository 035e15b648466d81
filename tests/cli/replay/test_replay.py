"""`gpu-dash replay` runs a stored failed call again, in the app's own code."""

import json
import os
import shutil
import sys
import textwrap
from pathlib import Path

import pytest
from support.processes import NO_TORCH, run
from support.profiles import command

APP = """
    import json, os, pathlib
    import gradio as gr
    from gpu_dash import get_gpu_manager, zerogpu_decorator

    class Painter:
        @zerogpu_decorator(name="paint")
        def paint(self, file, width, request: gr.Request, hf_token="default", progress=gr.Progress()):
            text = pathlib.Path(file).read_text()
            print("painting", text, request, hf_token, os.environ.get("SPACES_ZERO_GPU"))
            yield
            if width == 100:  # The fault.
                raise ValueError("too narrow")

    painter, another_lock = Painter(), __import__("threading").Lock()

    @zerogpu_decorator(name="embed")
    async def embed(text, lock):
        raise KeyError(text)

    if os.environ.get("SERVING"):
        import asyncio, contextlib, threading
        (upload := pathlib.Path("uploads/photo.txt").absolute()).write_text("a cat")
        with contextlib.suppress(ValueError):
            list(painter.paint(str(upload), 100, gr.Request(), "typed"))
        list(painter.paint(str(upload), 512, None))
        with contextlib.suppress(KeyError):
            asyncio.run(embed("text", threading.Lock()))
        pathlib.Path("ids").write_text(json.dumps([record.id for record in get_gpu_manager().recent_calls()]))
    else:
        gr.Interface(str, "text", "text").launch()
        raise SystemExit("The app was served.")
"""
GPU_DASH = [sys.executable, "-m", "gpu_dash"]


@pytest.fixture(scope="module")
def space(tmp_path_factory):
    """A folder with an app's archive and its file, as after a download from a Space, and its calls' ids."""
    folder = tmp_path_factory.mktemp("space")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        os.mkdir("uploads")
        Path("painting.py").write_text(textwrap.dedent(APP))
        variables = {
            "GPU_DASH_HOME": "home",
            "GPU_DASH_ARCHIVE_DIR": "bucket",
            "GPU_DASH_STORE_INPUTS": "failed",
        }
        status, output = run(
            [sys.executable, "painting.py"], SERVING="1", GRADIO_TEMP_DIR="uploads", **variables
        )
        assert status == 0, output
        shutil.rmtree("uploads")
        return folder, dict(zip(["embed", "ok", "paint"], json.loads(Path("ids").read_text()), strict=True))


@pytest.fixture
def ids(space, monkeypatch):
    shutil.copytree(space[0] / "bucket", "bucket")
    shutil.copy(space[0] / "painting.py", ".")
    monkeypatch.setenv("GPU_DASH_ARCHIVE_DIR", "bucket")
    return space[1]


def test_it_fails_again_with_the_same_input_and_leaves_the_history_alone(ids, tmp_path):
    before = sorted(tmp_path.glob("bucket/**/*"))
    status, output = run([*GPU_DASH, "replay", ids["paint"][:8]])

    assert status == 1, output
    assert "painting a cat None default None" in output and "ValueError: too narrow" in output
    assert "the app's own painter is used" in output and "hf_token is <not kept" in output
    assert sorted(tmp_path.glob("bucket/**/*")) == before and not (tmp_path / "home").exists()


def test_it_succeeds_on_the_emulator_once_the_code_is_fixed(ids):
    Path("fixed.py").write_text(Path("painting.py").read_text().replace("width == 100", "False"))
    status, output = run(
        [*GPU_DASH, "replay", ids["paint"], "--on", "emulator", "--app", "fixed.py"], **NO_TORCH
    )
    assert status == 0 and "painting a cat None default true" in output and "paint: ok" in output, output


def test_an_argument_that_was_not_kept_is_named(ids):
    status, output = run([*GPU_DASH, "replay", ids["embed"]])
    assert status == 2 and "because lock is <lock, not kept>" in output and "Traceback" not in output


def test_a_call_that_cannot_be_replayed_says_why(ids, capsys):
    assert "outcome ok are not kept" in command(capsys, "replay", ids["ok"])[1]
    assert "no file gone.py" in command(capsys, "replay", ids["paint"], "--app", "gone.py")[1]
    shutil.rmtree("bucket/inputs")
    assert 'store_inputs = "failed"' in command(capsys, "replay", ids["paint"])[1]


SPLIT_APP = {
    "src/voices.py": """
        from gpu_dash import zerogpu_decorator

        class Voice:
            @zerogpu_decorator(name="speak")
            def speak(self, number):
                return open("styles.txt").read().split()[number]
    """,
    "src/registry.py": """
        from voices import Voice
        narrator = Voice()
    """,
    "src/main.py": """
        import contextlib, json, os, pathlib
        import gradio as gr
        import registry
        from gpu_dash import get_gpu_manager

        if __name__ == "__main__":
            guest = registry.Voice()
            if not os.environ.get("SERVING"):
                gr.Interface(str, "text", "text").launch()
                raise SystemExit("The app was served.")
            for speak in (registry.narrator.speak, guest.speak):
                with contextlib.suppress(IndexError):
                    speak(5)
            pathlib.Path("ids").write_text(json.dumps([call.id for call in get_gpu_manager().recent_calls()]))
    """,
    "styles.txt": "calm loud",
}


def test_it_finds_an_apps_objects_and_relative_files_and_tells_a_new_failure_from_the_old(
    tmp_path, monkeypatch
):
    (tmp_path / "space/src").mkdir(parents=True)
    monkeypatch.chdir("space")
    for name, text in SPLIT_APP.items():
        Path(name).write_text(textwrap.dedent(text))
    status, output = run([sys.executable, "src/main.py"], SERVING="1", GPU_DASH_STORE_INPUTS="failed")
    assert status == 0, output
    guest, narrator = json.loads(Path("ids").read_text())
    monkeypatch.chdir(tmp_path)

    status, output = run([*GPU_DASH, "replay", guest])
    assert status == 1 and "own guest is used" in output and "IndexError" in output, output
    assert "different failure" not in output

    os.remove("space/styles.txt")
    status, output = run([*GPU_DASH, "replay", narrator])
    assert status == 1 and "own narrator is used" in output and "FileNotFoundError" in output, output
    assert "a different failure. The stored call's was error (IndexError)" in output

    (app := Path("space/src/main.py")).write_text(app.read_text().replace(".launch()", ".serve_for_ever()"))
    status, output = run([*GPU_DASH, "replay", guest])
    assert status == 2 and "self was the global guest of __main__" in output, output
