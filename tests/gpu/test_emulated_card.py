"""`gpu-dash emulate --device cuda` runs apps with `spaces` unchanged, on a real card or the stand-in."""

import importlib.util
import json
import re
import site
import subprocess
from pathlib import Path

import pytest
from support.processes import EMULATE, environment, python, script
from support.waiting import eventually
from support.work import MB

from gpu_dash.devices import nvml

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("spaces"), reason="spaces is not installed"),
    pytest.mark.skipif(not importlib.util.find_spec("gradio"), reason="gradio is not installed"),
]

ON_CUDA = [*EMULATE, "--device=cuda", "--quota=10000"]
WEIGHTS_MB = 16
BLOB = ".cache/huggingface/hub/models--someone--model/blobs/0123"

APP = """
    import json, os, pathlib
    import gradio as gr, psutil, spaces, torch
    from spaces.config import Config
    from spaces.zero import torch as client
    from support.cuda import stand_in
    from support.waiting import eventually
    from support.work import MB, spin, vram
    from gpu_dash import MemoryLimitExceeded, get_gpu_manager, stats_tab, zerogpu_decorator

    weights = torch.load(os.environ["WEIGHTS"], mmap=True).to("cuda")

    @zerogpu_decorator(memory_mb=256)
    def work(megabytes):
        held = vram(torch, megabytes)
        if megabytes > 256 and stand_in.is_mig():  # With no cap there, it takes a sample to find it.
            spin()
        del held
        return {
            "pid": os.getpid(),
            "card": os.environ["CUDA_VISIBLE_DEVICES"],
            "allocated_mb": torch.cuda.memory_allocated() / MB,
            "values_arrived": weights.is_cuda and weights.cpu().equal(torch.arange(len(weights))),
        }

    @zerogpu_decorator
    def hold(megabytes):
        held = vram(torch, megabytes)
        yield len(held)
        eventually(pathlib.Path("done").exists)

    @spaces.GPU
    def is_running(pid):
        return psutil.pid_exists(pid)

    with gr.Blocks() as demo:
        stats_tab()
    demo.launch(prevent_thread_lock=True)
    read_cards = get_gpu_manager()._engine.readings
    seen = {
        "folder": Config.zerogpu_offload_dir,
        "packed_mb": sum(p.stat().st_size for p in pathlib.Path(Config.zerogpu_offload_dir).iterdir()) / MB,
        "modules": [getattr(client, name).__module__ for name in ("pack", "unpatch", "init", "move")],
        "cold": work(200),
        "warm": work(50),
    }
    try:
        work(1024)
    except MemoryLimitExceeded as error:
        seen["refusal"] = str(error)
    seen["idle_worker_ran_on"] = is_running(work(10)["pid"])
    seen["calls"] = [
        {name: getattr(call, name) for name in ("outcome", "cold", "peak_memory_mb")}
        for call in reversed(get_gpu_manager().recent_calls())
    ]
    for _ in hold(100):
        live = eventually(lambda: (card := read_cards()[0]).total_mb and card.used_mb > 99 and card)
        seen["live"] = {"used_mb": live.used_mb, "total_mb": live.total_mb}
        pathlib.Path("done").touch()
    seen["web_process_started_cuda"] = torch.cuda.is_initialized()
    print("SEEN", json.dumps(seen))
    demo.close()
"""


def fill_home(home, torch):
    """Make a home folder with weights in its Hub cache, and return the variables that select it."""
    for path in (home / BLOB, home / ".zerogpu/tensors/mine"):
        path.parent.mkdir(parents=True)
        torch.save(torch.arange(WEIGHTS_MB * MB // 8), path)
    return {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}


def files_in(folder):
    return {path.relative_to(folder): path.stat().st_size for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def seen(tmp_path_factory, cuda_torch):
    """Run the app once, on the last visible card, and give what it reports."""
    home = tmp_path_factory.mktemp("home")
    variables = fill_home(home, cuda_torch) | {"CUDA_VISIBLE_DEVICES": nvml.visible_gpus()[-1].uuid}
    before = files_in(home)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("app"))
        output = python(APP, ON_CUDA, WEIGHTS=str(home / BLOB), GPU_DASH_HOME=str(Path.cwd()), **variables)
    return json.loads(re.search("SEEN (.*)", output)[1]) | {"before": before, "after": files_in(home)}


def test_the_clients_own_code_packs_the_weights_and_moves_them_to_the_card(seen):
    assert set(seen["modules"]) == {"spaces.zero.torch.patching"}
    assert seen["packed_mb"] == WEIGHTS_MB and not seen["web_process_started_cuda"]
    assert seen["cold"]["values_arrived"] and seen["cold"]["allocated_mb"] == pytest.approx(WEIGHTS_MB, abs=1)
    assert seen["warm"] == seen["cold"]


def test_a_worker_gets_the_card_that_cuda_visible_devices_names(seen):
    assert seen["cold"]["card"] == nvml.visible_gpus()[-1].uuid


def test_a_calls_memory_is_vram_and_leaves_out_the_weights(seen, torch):
    cold, warm = seen["calls"][:2]

    assert (cold["cold"], warm["cold"]) == (True, False)
    assert (cold["peak_memory_mb"], warm["peak_memory_mb"]) == pytest.approx((200, 50), abs=2)
    total_mb = torch.cuda.get_device_properties(torch.cuda.device_count() - 1).total_memory / MB
    assert seen["live"] == pytest.approx({"used_mb": WEIGHTS_MB + 100, "total_mb": total_mb}, abs=2)


def test_a_call_over_its_cap_is_stopped_and_the_next_one_works(seen):
    assert "went over its 256 MB" in seen["refusal"]
    assert [call["outcome"] for call in seen["calls"]] == ["ok", "ok", "memory_limit", "ok"]


def test_an_idle_worker_ends_before_another_moves_weights_to_its_gpu(seen):
    assert not seen["idle_worker_ran_on"]


def test_the_hub_cache_and_the_clients_usual_folder_are_untouched_and_the_pack_is_deleted(seen):
    assert Path(BLOB) in seen["before"] and seen["before"].items() <= seen["after"].items()
    assert not Path(seen["folder"]).parent.exists()


def test_the_users_own_variables_delete_nothing_and_a_killed_emulator_leaves_no_pack(torch, tmp_path):
    home = tmp_path / "user"
    variables = fill_home(home, torch) | {
        "ZEROGPU_OFFLOAD_DIR": str(home / ".zerogpu/tensors"),
        "ZEROGPU_MMAP_AUTOPRUNE_PATTERN": str(home / BLOB),
    }
    before = files_in(home)
    app = script(f"""
        import pathlib, time
        import gradio as gr, torch
        weights = torch.load({str(home / BLOB)!r}, mmap=True).to("cuda")
        with gr.Blocks() as demo:
            gr.Markdown()
        demo.launch(prevent_thread_lock=True)
        pathlib.Path("launched").touch()
        time.sleep(600)
    """)
    with open("log", "w") as log:
        process = subprocess.Popen([*ON_CUDA, app], stdout=log, stderr=log, env=environment(**variables))
    try:
        eventually(lambda: Path("launched").exists() or process.poll() is not None, timeout=150)
        packs = list(home.glob(".zerogpu/tensors/gpu-dash-weights-*/tensors/*"))
        assert [pack.stat().st_size for pack in packs] == [WEIGHTS_MB * MB], Path("log").read_text()
    finally:
        process.kill()
        process.wait()

    eventually(lambda: not packs[0].parents[1].exists())
    assert before.items() <= files_in(home).items()
