"""The arguments of failed calls are kept as plain data and files, within bounds, and without secrets."""

import json
import math
import os
import zipfile
from contextlib import suppress
from pathlib import Path

import gradio as gr
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support.profiles import explained
from support.stats import draw

from gpu_dash import GPUDashError, GPUResourceManager, Settings, zerogpu_decorator
from gpu_dash.core.text import without_tokens
from gpu_dash.history import paths
from gpu_dash.history.details import arguments, input_files

TOKEN = "hf_" + "a1B2" * 9


@pytest.fixture
def manager(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path / "uploads"))
    (tmp_path / "uploads").mkdir()
    return GPUResourceManager(
        False, settings=Settings(store_inputs="failed", archive_dir=tmp_path / "bucket")
    )


def stored(manager, *args, **kwargs):
    """Make a call that changes its arguments and fails. Return the file that has them."""

    def fail(*args, **kwargs):
        for value in args:
            with suppress(Exception):
                value[0] = 99
        raise ValueError

    with suppress(ValueError):
        zerogpu_decorator(fail, manager=manager)(*args, **kwargs)
    manager._engine.history.store()
    folders = paths.inputs_folders(manager.settings, False)
    return input_files.InputFile(input_files.find(folders, manager.recent_calls(1)[0].id))


def decoded(file):
    values = [each["value"] for each in file.listing["arguments"]]
    return arguments.decode(values, file.attachment, Path("replayed").absolute(), lambda form: form["is"])


LEAVES = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text("aé\ud800\0<")
    | st.binary()
)
KEYS = st.sampled_from(["is", "items", 1, (1, 2), None])


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.recursive(
        LEAVES, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(KEYS, inner), max_leaves=12
    )
)
def test_plain_data_comes_back_equal(value):
    encoder = arguments.Encoder()
    text = json.dumps(encoder.encode_argument("value", value))
    assert repr(arguments.decode(json.loads(text), encoder.attachments.__getitem__, Path(), None)) == repr(
        value
    )
    json.dumps(arguments.describe(json.loads(text)), allow_nan=False)


def test_files_arrays_and_images_come_back_as_they_were_before_the_call(manager, tmp_path):
    (upload := tmp_path / "uploads/cat.wav").write_bytes(b"sound")
    (private := tmp_path / "private.txt").write_text("not an upload")
    image, sound = Image.effect_noise((4, 3), 50).convert("RGB").quantize(4), np.arange(6, dtype=np.int16)

    file = stored(
        manager, str(upload), str(private), image, sound.copy(), [1, math.inf], np.float32(2), upload
    )
    upload.unlink()
    path, typed, new_image, new_sound, history, scalar, as_path = decoded(file)

    assert Path(path).read_bytes() == as_path.read_bytes() == b"sound" and path.name.endswith("cat.wav")
    assert (typed, new_image, history) == (str(private), image, [1, math.inf])
    assert new_sound.dtype == np.int16 and (new_sound == sound).all() and repr(scalar) == repr(np.float32(2))
    with zipfile.ZipFile(file.path) as archive:
        assert not any(b"not an upload" in archive.read(name) for name in archive.namelist())


@pytest.mark.torch
def test_a_tensor_comes_back(manager):
    torch = pytest.importorskip("torch")
    tensors = [torch.arange(6).bfloat16().reshape(2, 3).T, torch.tensor(True), torch.empty(0, 2)]
    back = decoded(stored(manager, tuple(tensors)))[0]
    assert all(new.dtype == old.dtype and new.equal(old) for new, old in zip(back, tensors, strict=True))


def test_no_token_header_or_pickle_is_stored(manager):
    request = gr.Request(username="ann", headers={"x-ip-token": "header-secret"})
    profile = gr.OAuthProfile(
        {"name": "a", "preferred_username": "profile-secret", "profile": "", "picture": ""}
    )
    file = stored(
        manager,
        request,
        gr.OAuthToken("oauth-secret", "", 0),
        profile,
        f"use {TOKEN} please",
        ({"headers": {"x": "nested-secret"}, "max_new_tokens": 5},),
        np.array([object()]),
        hf_token="typed-secret",
        apiKey="key-secret",
        githubToken="camel-secret",
        special_access_token="special-secret",
        trigger_token="<sks>",
        special_token="<think>",
    )

    with zipfile.ZipFile(file.path) as archive:
        assert archive.namelist() == ["call.json"]
        assert b"-secret" not in archive.read("call.json") and TOKEN.encode() not in archive.read("call.json")
    nested = ({"headers": "secret", "max_new_tokens": 5},)
    assert decoded(file) == [
        *["object"] * 3,
        "use [token removed] please",
        nested,
        "object",
        "secret",
        "secret",
        "secret",
        "secret",
        "<sks>",
        "<think>",
    ]


def test_an_argument_past_the_bounds_is_left_out_and_named(manager):
    loop = []
    loop.append(loop)
    file = stored(manager, bytes(49 * 2**20), (list(range(100_000)),), (loop,), "small")
    assert decoded(file) == ["lost", "lost", "lost", "small"] and file.path.stat().st_size < 1000
    assert "over 48 MB" in explained(manager).arguments["number 1"]


def test_only_the_latest_failures_are_kept_and_the_archive_has_them_too(manager, tmp_path, monkeypatch):
    monkeypatch.setattr(input_files, "MAX_CALLS", 3)
    for number in range(5):
        stored(manager, number)
        manager._engine.history.archiver.sync()
    zerogpu_decorator(len, manager=manager)("it succeeds")
    with suppress(ValueError):
        zerogpu_decorator(len, check=int, manager=manager)("it is rejected")
    manager._engine.history.save()

    for folder in (tmp_path / "home/inputs", tmp_path / "bucket/inputs"):
        assert [decoded(input_files.InputFile(path)) for path in sorted(folder.iterdir())] == [[2], [3], [4]]
    assert input_files.prune(tmp_path / "home/inputs", 0, max_history_bytes=2000) <= 500
    assert (
        input_files.prune(tmp_path / "home/inputs", 2e9 * 2, 2**30)
        == 0
        == len(os.listdir(tmp_path / "home/inputs"))
    )


@pytest.mark.parametrize(
    "change", [Path.unlink, lambda path: path.write_bytes(b"after")], ids=["deleted", "changed"]
)
def test_an_upload_comes_back_as_it_was_before_the_function_touched_it(manager, tmp_path, change):
    (upload := tmp_path / "uploads/cat.wav").write_bytes(b"first")
    with suppress(ZeroDivisionError):
        zerogpu_decorator(lambda path: (change(Path(path)), 1 / 0), manager=manager)(str(upload))
    manager._engine.history.store()

    (path,) = decoded(input_files.InputFile(next((tmp_path / "home/inputs").iterdir())))
    assert Path(path).read_bytes() == b"first"


def test_a_phone_photo_fits(manager):
    assert decoded(stored(manager, Image.new("RGB", (4032, 3024))))[0].size == (4032, 3024)


def test_a_token_in_an_errors_message_is_removed(tmp_path):
    manager = GPUResourceManager(False, settings=Settings(store_error_text=True))

    def fail():
        raise ValueError(f"bad {TOKEN}") from OSError(f"refused {TOKEN}")

    with pytest.raises(ValueError, match=TOKEN):  # The caller's own exception is not changed.
        zerogpu_decorator(fail, manager=manager)()
    assert manager._engine.history.store().query("SELECT error, chained_error FROM calls") == [
        ("bad [token removed]", "OSError: refused [token removed]")
    ]


def test_by_default_no_argument_reaches_the_disk(manager, tmp_path):
    manager.update_settings(store_inputs=None)
    with suppress(ValueError):
        zerogpu_decorator(int, manager=manager)("a prompt")
    manager._engine.history.save()
    assert not list(tmp_path.glob("*/inputs*"))


def test_the_page_shows_them_as_text_and_names_a_damaged_file(manager):
    file = stored(manager, "<img src=x>")
    page = draw(manager, f"call={manager.recent_calls(1)[0].id}")["page"]
    assert "&lt;img src=x&gt;" in page and "gpu-dash replay" in page

    file.path.write_bytes(file.path.read_bytes()[:40])
    assert "cannot be read: BadZipFile" in draw(manager, f"call={manager.recent_calls(1)[0].id}")["page"]
    with pytest.raises(GPUDashError, match="cannot be read"):
        input_files.InputFile(file.path)


def test_a_folder_that_cannot_be_written_costs_only_the_arguments(manager, tmp_path, caplog):
    (tmp_path / "home").mkdir()
    (tmp_path / "home/inputs").touch()
    for _ in range(2):
        with pytest.raises(ValueError):
            zerogpu_decorator(int, manager=manager)("a prompt")
        assert explained(manager).arguments is None
    assert sum("arguments cannot be kept" in message for message in caplog.messages) == 1


def test_an_image_that_has_not_been_read_is_left_unread(manager):
    Image.new("RGB", (8, 8), "red").save("red.png")
    with Image.open("red.png") as image:
        (copy,) = decoded(stored(manager, image))
        image.verify()  # This raises if the image has been read.
    assert copy.getpixel((0, 0)) == (255, 0, 0)


def test_tokens_are_removed_in_one_pass():
    tokens = ["github_pat_" + "a" * 30, "gho_" + "a" * 30, "Bearer " + "a" * 20, "eyJ" + "a" * 9 + ".b.c"]
    assert without_tokens(" ".join(tokens)) == " ".join(["[token removed]"] * 4)
    # A pattern that starts again inside this word would run for hours.
    assert without_tokens(long_word := "eyJ-" * 1_000_000) == long_word
