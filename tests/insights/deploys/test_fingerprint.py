"""What makes a start a deploy, and what leaves it a restart."""

import json
import subprocess
import sys
import threading
import types
from pathlib import Path

import pytest
from support.machine import LARGE, SMALL
from support.processes import python, run
from support.profiles import command

from gpu_dash import GPUResourceManager, Settings, zerogpu_decorator
from gpu_dash.insights.deploys import app_code, changes, fingerprint, hub_models, packages

APP = """
from gpu_dash import get_gpu_manager, zerogpu_decorator

@zerogpu_decorator
def work():
    from helpers import (
        late,
    )

work()
print(get_gpu_manager().recent_calls()[0].deploy)
"""
OLD, NEW = "1" * 40, "2" * 40


def install(name, version, **origin):
    folder = Path(f"site/{name}.dist-info")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n\nName: other\n"
    )
    if origin:
        (folder / "direct_url.json").write_text(json.dumps(origin))


def git(*words):
    command = ["git", "-c", "user.name=x", "-c", "user.email=x@example.invalid", *words]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def test_a_start_is_a_deploy_only_if_something_that_the_app_uses_has_changed(capsys):
    Path("helpers").mkdir()
    Path("helpers/late.py").write_text("from . import deep\n")
    Path("helpers/deep.py").write_text("")
    install("Some_Package", "5.26")

    def start(**variables):
        return python(f"import sys; sys.path.append('site')\n{APP}", **variables).split()[-1]

    first = start()
    Path("unrelated.py").write_text("x = 1")
    restart = start(GPU_DASH_TOKEN="a-secret", GPU_DASH_MAX_WAITING="24")
    install("Some_Package", "5.27")
    upgrade = start()
    Path("helpers/deep.py").write_text("x = 1")
    edit = start(GPU_DASH_MAX_WAITING="5")

    found = command(capsys, "deploys", "--json")[1]["deploys"]
    assert restart == first
    assert [(each["id"], each["starts"], each["summary"]) for each in found] == [
        (edit, 1, "code changed in helpers/deep.py; max_waiting set to 5"),
        (upgrade, 1, "same code; some-package 5.26 to 5.27"),
        (first, 2, "the first deploy on record"),
    ]
    assert (
        found[1]["changes"][0].items() >= {"what": "some-package", "before": "5.26", "after": "5.27"}.items()
    )
    assert "To undo it, in requirements.txt:\n    some-package==5.26\n" in command(capsys, "deploys")[1]
    exported = run([sys.executable, "-m", "gpu_dash", "export", "--format=jsonl"])[1].splitlines()
    assert [json.loads(line)["deploy"] for line in exported] == [first, first, upgrade, edit]


@pytest.mark.everywhere
def test_no_call_waits_for_the_fingerprint_and_each_gets_its_deploy(manager, monkeypatch):
    may_go_on = threading.Event()
    monkeypatch.setattr(packages, "installed", lambda: may_go_on.wait(60) and {"torch": "1"})
    monkeypatch.setattr("gpu_dash.history.events.recorder._FINGERPRINT_WAIT_S", 60)
    work = zerogpu_decorator(len)

    assert work("a") == 1 and manager._engine.history.events.deploy is None
    may_go_on.set()
    work("b")

    stored = manager._engine.history.store().latest_calls(5)
    assert [each.deploy for each in [*manager.recent_calls(), *stored]] == [
        manager._engine.history.events.deploy
    ] * 4
    assert len(stored[0].deploy) == 12


def test_settings_count_without_secrets_folders_or_defaults_and_a_broken_part_is_left_out():
    secrets = {"token": "sesame", "webhook_url": "https://example.invalid/sesame"}
    given = {
        "archive_dir": "bucket",
        "max_wait_s": 60,
        "profile": False,
        "functions": {"f": {"time_limit": 5}},
    }

    facts = fingerprint.take([], Settings(**secrets, **given), lambda: 1 / 0)

    assert {name: value for name, value in facts.items() if name.startswith(("setting", "gpu"))} == {
        "setting profile": "false",
        "setting functions.f.time_limit": "5",
    }
    assert facts["package pytest"] == pytest.__version__ and "sesame" not in json.dumps(facts)


def test_the_gpus_are_part_of_it(machine):
    machine.has(SMALL, SMALL._replace(uuid=LARGE.uuid))
    engine = machine.manager()._engine

    assert fingerprint.take([], engine.settings, engine._gpu_names)["gpu"] == f"2 x {SMALL.name}"
    assert GPUResourceManager(False)._engine._gpu_names() == []


def test_a_package_from_git_changes_with_its_commit_and_its_pin_has_no_password(monkeypatch):
    monkeypatch.syspath_prepend("site")
    facts = []
    for commit in (OLD, NEW):
        install(
            "lib",
            "1.0.dev0",
            url="https://me:pw@example.invalid/lib",
            vcs_info={"vcs": "git", "commit_id": commit},
        )
        facts.append({"package lib": packages.installed()["lib"]})

    (change,) = changes.between(*facts)

    assert change.describe() == "lib 1.0.dev0 (1111111) to 1.0.dev0 (2222222)"
    assert change.pin == f"lib @ git+https://example.invalid/lib@{OLD}"


def test_the_commit_is_found_as_git_finds_it(tmp_path):
    (folder := tmp_path / "src").mkdir()
    git("init", "--quiet")
    assert app_code.commit(folder) is None
    git("commit", "--allow-empty", "-m", "first")
    for step in (
        ["status"],
        ["pack-refs", "--all"],
        ["checkout", "--detach"],
        ["worktree", "add", "-b", "b", "other"],
    ):
        git(*step)
        assert app_code.commit(folder) == git("rev-parse", "HEAD")
    git("-C", "other", "commit", "--allow-empty", "-m", "second")
    assert app_code.commit(tmp_path / "other") == git("rev-parse", "b") != git("rev-parse", "HEAD")


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Give a function that adds a commit of a model to an empty Hub cache, and returns its folder."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))

    def publish(name, commit):
        repo = tmp_path / f"hub/models--{name.replace('/', '--')}"
        for folder in ("refs", f"snapshots/{commit}"):
            (repo / folder).mkdir(parents=True, exist_ok=True)
        (repo / "refs/main").write_text(commit)
        return repo / "snapshots" / commit

    return publish


@pytest.mark.torch
def test_the_revisions_of_real_models_are_found_and_other_cached_models_are_not(publish, tmp_path):
    transformers, diffusers = pytest.importorskip("transformers"), pytest.importorskip("diffusers")
    config = transformers.BertConfig(hidden_size=4, num_hidden_layers=1, num_attention_heads=1, vocab_size=9)
    transformers.BertModel(config).save_pretrained(publish("me/text", OLD))
    unet = diffusers.UNet2DModel(
        block_out_channels=(32,), down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",)
    )
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(publish("me/image", NEW))
    publish("me/unused", OLD)
    offline = {"local_files_only": True, "cache_dir": tmp_path / "hub"}
    app = {
        "models": {
            "text": types.SimpleNamespace(model=transformers.AutoModel.from_pretrained("me/text", **offline))
        },
        "pipe": diffusers.DiffusionPipeline.from_pretrained("me/image", **offline),
    }

    assert hub_models.revisions([app]) == {"me/text": OLD, "me/image": NEW}


def test_a_downloaded_file_counts_and_on_a_space_so_does_the_whole_cache(publish, monkeypatch):
    class Touchy:
        def __getattribute__(self, name):
            raise AssertionError("the app's code was run")

    circle = []
    circle += [circle, Touchy(), publish("me/weights", OLD) / "model.onnx"]
    publish("me/lora", NEW)

    assert hub_models.revisions([{"circle": circle}]) == {"me/weights": OLD}
    monkeypatch.setenv("SPACE_ID", "me/demo")
    monkeypatch.setattr(hub_models.paths, "outlasts_restarts", lambda folder: False)
    assert hub_models.revisions([{}]) == {"me/weights": OLD, "me/lora": NEW}


@pytest.mark.parametrize(
    ("name", "before", "after", "summary", "pin"),
    [
        ("package torch", "2.9.1+cu128", "2.11.0+cu130", "torch 2.9.1+cu128 to 2.11.0+cu130", "torch==2.9.1"),
        ("package torch", "2.9.1+cu128", "2.9.1+cpu", "torch 2.9.1+cu128 to 2.9.1+cpu", "torch==2.9.1+cu128"),
        ("package gradio", "6.1", "6.2", "gradio 6.1 to 6.2", "sdk_version: 6.1"),
        ("package spaces", "0.50", "0.51", "spaces 0.50 to 0.51", None),
        ("package peft", None, "1.0", "peft 1.0 added", None),
        ("package peft", "1.0", None, "peft 1.0 removed", "peft==1.0"),
        ("python", "3.10.13", "3.12.1", "python 3.10.13 to 3.12.1", 'python_version: "3.10.13"'),
        ("model me/a", OLD, NEW, "me/a 1111111 to 2222222", f'revision="{OLD}"'),
        ("setting profile", None, "false", "profile set to false", None),
        ("setting profile", "false", None, "profile reset to its default", None),
        ("setting max_waiting", "5", "6", "max_waiting 5 to 6", None),
        ("gpu", "A10G", "L4", "gpu A10G to L4", None),
        ("commit", OLD, NEW, "commit 1111111 to 2222222", None),
        ("later kind", "a", "b", "kind a to b", None),
    ],
)
def test_each_change_has_its_words_and_its_pin(name, before, after, summary, pin):
    found = changes.between(*({name: value} if value else {} for value in (before, after)))

    assert (changes.summarize(found), found[0].pin) == (f"same code; {summary}", pin)


def test_a_long_list_of_changes_is_summarized_with_the_likeliest_causes_first():
    names = ["anyio", "certifi", "idna", "transformers", "torch"]
    found = changes.between(*({f"package {name}": version for name in names} for version in "12"))

    assert (
        changes.summarize(found) == "same code; torch 1 to 2; transformers 1 to 2; anyio 1 to 2; and 2 more"
    )
