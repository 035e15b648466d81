"""An app that gets a finding shows the stated consequence on the emulator, and its cure shows neither.

The faults that leave an app running share one app, as each emulated app takes seconds to start. In the apps,
`<<this|that>>` is `this` in the faulty version and `that` in the cured one.
"""

import json
import re
import sys
import textwrap
from pathlib import Path

import pytest
from support.processes import EMULATE, NO_TORCH, run

from gpu_dash.cli.doctor import code
from gpu_dash.cli.doctor.code.project import Project

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the emulator needs Linux")

APP = """
    from gpu_dash import get_gpu_manager, zerogpu_decorator
    import multiprocessing.pool, pathlib, tempfile, threading, time
    import gradio as gr, spaces, torch

    gpu = zerogpu_decorator(duration=30)
    on_cuda, on_cpu = torch.nn.Linear(1, 1, bias=False), torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(on_cuda.weight), torch.nn.init.ones_(on_cpu.weight)
    on_cuda.to("cuda")
    lazy, last, voice, both_wrote = None, "old", "old", threading.Barrier(2)

    @zerogpu_decorator(duration=<<250|30>>)
    def lockout(text): return "ran"

    @spaces.GPU(duration=<<0.5|30>>)
    def empty(text):
        time.sleep(<<60|0>>)
        return "ran"

    @zerogpu_decorator(duration=lambda text<<|, *others>>: 30)
    def estimated(text, progress=gr.Progress()): return "ran"

    @gpu
    def step(items): return items
    def looped(text):
        <<[step([item]) for item in text]|step(list(text))>>
        return sum(call.function == "step" for call in get_gpu_manager().recent_calls())

    def load():
        global lazy
        if lazy is None:
            lazy = torch.nn.Linear(1, 1, bias=False)
            lazy.load_state_dict({"weight": torch.ones(1, 1)})
            return "loaded now"
        return "loaded before"
    <<|load()>>
    @gpu
    def loading(text):
        if text == "fail": raise ValueError
        return load()

    <<|@gpu>>
    def moving(text): return torch.ones(1).to("cuda").item()

    def weights(text): return <<on_cuda|on_cpu>>(torch.ones(1)).item()

    @gpu
    def cuda_result(text): return torch.ones(1, device="cuda")<<|.cpu().item()>>

    @gpu
    def take(value): return "ran"
    def argument(text): return take(<<lambda: text|text>>)

    @gpu
    def result(text): return <<(letter for letter in text)|text>>

    @gpu
    def pool(text):
        with <<multiprocessing.Pool|multiprocessing.pool.ThreadPool>>(1): return "ran"

    @gpu
    def compute(text):
        <<global last; last = text|pass>>
        return text
    def remember(text):
        <<compute(text)|global last; last = compute(text)>>
    def recall(text): return last

    @gpu
    def add_turn(text, turns):
        turns.append(text)
        return len(turns)<<|, turns>>

    @gpu
    def say(<<|voice>>): return voice
    def speak(text): return say(<<|voice>>)
    def choose(text):
        global voice
        voice = text

    def render(text):
        path = <<"out.txt"|tempfile.mkdtemp(dir=".") + "/out.txt">>
        with open(path, "w") as file: file.write(text)
        both_wrote.wait(60)
        return path

    with gr.Blocks() as demo:
        box, state = gr.Textbox(), gr.State([])
        HANDLERS
        box.submit(add_turn, [box, state], <<box|[box, state]>>)
        box.submit(render, box, gr.File(), concurrency_limit=2)
    url = demo.queue(max_size=8).launch(prevent_thread_lock=True)[1]
    exec(pathlib.Path("visit.txt").read_text())
"""
HANDLERS = (
    "lockout empty estimated looped loading moving weights cuda_result argument result pool "
    "remember recall speak choose"
)
VISIT = """
import gradio_client, json
client = gradio_client.Client(url, verbose=False)

def ask(name, text="new"):
    try:
        return str(client.predict(text, api_name=f"/{name}"))
    except Exception as error:
        return f"failed: {error}"

seen = {name: ask(name) for name in ("lockout", "empty", "estimated", "looped", "moving", "weights")}
seen |= {name: ask(name) for name in ("cuda_result", "argument", "result", "pool")}
seen["loading"] = [ask("loading"), ask("loading", "fail"), ask("loading")][::2]
seen["recall"] = [ask("remember"), ask("recall")][-1]
seen["add_turn"] = [ask("add_turn"), ask("add_turn")][-1]
seen["speak"] = [ask("speak"), ask("choose"), ask("speak")][-1]
jobs = [client.submit(text, api_name="/render") for text in "ab"]
seen["render"] = len({pathlib.Path(job.result()).read_text() for job in jobs})
pathlib.Path("seen.json").write_text(json.dumps(seen))
"""
CURED = {
    **dict.fromkeys(["lockout", "empty", "estimated", "argument", "pool"], "ran"),
    **dict.fromkeys(["moving", "weights", "cuda_result"], "1.0"),
    **dict.fromkeys(["result", "recall", "speak"], "new"),
    **{"looped": "1", "loading": ["loaded before"] * 2, "add_turn": "2", "render": 2},
}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check_and_emulate(app, is_cured=False, **variables):
    """Return the rules of doctor's findings on an app, and what the app prints under the emulator."""
    wiring = "; ".join(f"box.submit({name}, box, box)" for name in HANDLERS.split())
    source = re.sub(r"<<(.*?)\|(.*?)>>", lambda found: found[1 + is_cured], textwrap.dedent(app))
    Path("app.py").write_text(source.replace("HANDLERS", wiring))
    Path("visit.txt").write_text(VISIT)
    rules = [found.rule for found in code.check(Project(Path.cwd(), "app.py"))]
    return rules, run([*EMULATE, "--cold-start=0", "app.py"], **variables)[1]


def seen(log):
    assert Path("seen.json").exists(), log
    return json.loads(Path("seen.json").read_text())


@pytest.mark.torch
def test_each_fault_of_a_running_app_shows():
    rules, log = check_and_emulate(APP)
    shown = seen(log)
    failed = {name for name, answer in shown.items() if str(answer).startswith("failed")}
    proofs = [
        ("tier-lockout", "375s requested" in shown["lockout"]),
        ("empty-reservation", "GPU task aborted" in shown["empty"]),
        ("duration-arguments", "estimated" in failed and "takes 1 positional argument but 2" in log),
        ("gpu-call-in-loop", shown["looped"] == "3"),
        ("weights-loaded-in-gpu-call", shown["loading"] == ["loaded now"] * 2),
        ("cuda-outside-gpu-call", "moving" in failed and "Low-level CUDA init" in log),
        ("weights-used-outside-gpu-call", shown["weights"] != "1.0" and "read as zeros" in log),
        ("cuda-result", "cuda_result" in failed and ".cpu()" in log),
        ("unpicklable-argument", "argument" in failed and "lambda" in log),
        ("unpicklable-result", "result" in failed and "cannot pickle 'generator'" in log),
        ("process-in-gpu-call", "pool" in failed and "daemonic processes" in log),
        ("lost-write", shown["recall"] == "old"),
        ("lost-write", shown["add_turn"] == "1"),
        ("stale-global", shown["speak"] == "old"),
        ("fixed-output-path", shown["render"] == 1),
    ]
    assert rules == [rule for rule, is_shown in proofs if is_shown], (shown, log)
    assert all(is_shown for _, is_shown in proofs)


@pytest.mark.torch
def test_the_cured_app_has_no_finding_and_no_fault():
    rules, log = check_and_emulate(APP, is_cured=True)
    assert (rules, seen(log)) == ([], CURED)
    assert "function detected" not in log and "before importing" not in log


@pytest.mark.torch
def test_cuda_before_the_import_stops_the_app():
    rules, log = check_and_emulate("import torch\ntorch.ones(1).to('cuda')\nimport spaces")
    assert rules == ["cuda-before-import"] and "CUDA has been initialized before importing" in log


def test_an_app_with_no_gpu_function_is_not_detected():
    app = """
        import spaces, gradio as gr
        gr.Interface(lambda text: text, "text", "text").launch(prevent_thread_lock=True)
    """
    rules, log = check_and_emulate(app, **NO_TORCH)
    assert rules == ["no-gpu-function"] and "No @spaces.GPU function detected" in log


def test_a_mounted_app_is_not_detected_and_spaces_refuses_async():
    app = """
        import spaces, fastapi, gradio as gr, uvicorn
        demo = gr.Interface(spaces.GPU(lambda text: text), "text", "text")
        app = gr.mount_gradio_app(fastapi.FastAPI(), demo, "/")
        uvicorn.run(app, port=0, limit_max_requests=0)

        @spaces.GPU
        async def run(text): ...
    """
    rules, log = check_and_emulate(app, **NO_TORCH)
    assert rules == ["never-launched", "async-gpu-function"]
    assert "No @spaces.GPU function detected" in log and "NotImplementedError" in log
