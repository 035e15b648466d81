"""Each recipe of docs/recipes.md does what the page says. tests/gpu has the one that needs CUDA."""

import functools
import re
import time
from pathlib import Path
from types import SimpleNamespace

import gradio as gr
import pytest
from support.clock import CLOCK
from support.processes import ROOT
from support.recipes import PAGE, RECIPES, run_recipe
from support.visitor import Visit
from support.waiting import eventually, everything_comes_back, outcomes, states
from support.work import grow

from gpu_dash import MemoryLimitExceeded, zerogpu_decorator
from gpu_dash.core import environment

IS_GRADIO_5 = gr.__version__.startswith("5.")


@pytest.fixture
def serve(manager, launch):
    """Give a function that launches a recipe's app, and returns a function that visits it."""

    def serve(app):
        url = launch(app.demo)
        (name,) = {event.api_name for event in app.demo.fns.values()} & {"predict", "chat", *vars(app)}
        return functools.partial(Visit, url, name)

    return serve


@pytest.fixture
def tokens_sent(monkeypatch):
    """The visitor's token in each request that `spaces` makes to ZeroGPU's scheduler."""
    from spaces.zero.api import APIClient

    tokens, schedule = [], APIClient.schedule

    def recording(self, **request):
        tokens.append(request["token"])
        return schedule(self, **request)

    monkeypatch.setattr(APIClient, "schedule", recording)
    return tokens


def test_every_recipe_on_the_page_is_run():
    tests = Path(__file__).read_text() + (ROOT / "tests/gpu/test_retrying_recipe.py").read_text()

    assert set(re.findall(r'run_recipe\(\s*"(.*?)"', tests)) == set(RECIPES)


def cached(model):
    """Return the cache's app. On an older Gradio, it has the decorator that the page gives instead."""
    edits = {}
    if not hasattr(gr, "cache"):
        (ours,) = re.findall(r"^@gr\.cache.*", RECIPES["A cache"], re.MULTILINE)
        edits[ours] = re.search(r"`(@functools.*?)`", PAGE.read_text())[1]
    return run_recipe("A cache", edits, model=model, functools=functools)


@pytest.mark.everywhere
def test_a_repeated_request_makes_no_call_even_after_the_worker_has_gone(serve, manager):
    visit = serve(cached(lambda prompt, seed: f"{prompt} {12 // seed}"))

    results = [visit("cat", seed).seen().get("result") for seed in (1, 1, 2, 0, 0, 1)]

    assert results == [["cat 12"], ["cat 12"], ["cat 6"], None, None, ["cat 12"]]
    assert outcomes(manager) == ["ok", "ok", "error", "error"]


@pytest.mark.everywhere
def test_a_cache_below_the_decorator_works_but_saves_no_call(serve, manager):
    cache = getattr(gr, "cache", functools.cache)

    def predict(text):
        return f"{text} {time.monotonic()}"

    visit = serve(SimpleNamespace(demo=gr.Interface(zerogpu_decorator(cache(predict)), "text", "text")))

    assert visit("cat").seen()["result"] == visit("cat").seen()["result"]
    assert outcomes(manager) == ["ok", "ok"]


@pytest.fixture
def limited(serve):
    """The app with a limit of two calls, at a time that the test sets. `ask` says if a request is served."""
    app = run_recipe("A limit for each visitor", model=str.upper)
    app.MAX_CALLS, app.now, app.time = 2, 0, SimpleNamespace(time=lambda: app.now)
    app.visit = serve(app)
    app.ask = lambda hops: "result" in app.visit("hi", headers={"x-forwarded-for": hops}).seen()
    return app


@pytest.mark.everywhere
def test_a_visitor_over_the_limit_asks_for_no_gpu_until_the_next_hour(limited, manager, tokens_sent):
    seen = [limited.visit("hi").seen() for _ in range(3)]

    assert [each.get("result") for each in seen] == [["HI"], ["HI"], None]
    assert seen[-1]["error"] == "You can make 2 requests an hour. Try again later."
    assert outcomes(manager) == ["ok", "ok", "rejected"]
    assert len(tokens_sent) == (2 if environment.is_emulated() else 0)
    assert limited.ask("8.8.8.8")
    limited.now += 3600
    assert limited.visit("hi").seen()["result"] == ["HI"]


@pytest.mark.parametrize(
    ("first", "same", "other"),
    [
        ("8.8.8.8, 10.0.0.1", "1.1.1.1, nonsense, 8.8.8.8, 10.0.0.2", "8.8.8.8, 8.8.4.4, 10.0.0.1"),
        ("2606:4700:0:1::1", "2606:4700:0:1::2", "2606:4700:0:2::1"),
        ("::ffff:8.8.8.8", "8.8.8.8", "::ffff:8.8.4.4"),
    ],
    ids=["proxies", "ipv6", "ipv4-in-ipv6"],
)
def test_a_visitor_is_the_last_public_address(limited, first, same, other):
    limited.MAX_CALLS = 1

    assert [limited.ask(hops) for hops in (first, same, other)] == [True, False, True]


def test_cached_examples_count_for_nobody(manager, launch):
    app = run_recipe("A limit for each visitor", model=str.upper)

    launch(gr.Interface(app.generate, "text", "text", examples=["hi"], cache_examples=True))

    assert outcomes(manager) == ["ok"] and not app.counts


def test_the_counts_are_bounded_and_keep_a_visitor_who_keeps_calling(limited):
    limited.MAX_CALLS, limited.MAX_VISITORS = 1, 2
    assert limited.ask("8.8.8.8")

    for number in range(1, 4):
        assert limited.ask(f"1.1.1.{number}") and not limited.ask("8.8.8.8")
    assert len(limited.counts) == 2


@pytest.mark.everywhere
def test_waiting_visitors_share_a_call_that_the_oldest_pays_for_and_any_can_fail(serve, manager, tokens_sent):
    def model(texts):
        eventually(Path("go").exists)
        if "bad" in texts:
            raise gr.Error("Bad input.")
        return [f"{text} of {len(texts)}" for text in texts]

    def batch(*texts):
        """Queue a visitor for each text while an earlier call runs, and return what they see."""
        Path("go").unlink(missing_ok=True)
        everything_comes_back(manager)
        earlier = visit("earlier")
        eventually(lambda: states(manager))
        waiting = [visit(text, headers={"x-ip-token": f"e30.e30.{text}"}) for text in texts]
        Path("go").touch()
        assert earlier.seen()["result"] == ["earlier of 1"]
        return [each.seen() for each in waiting]

    visit = serve(run_recipe("Batching", model=model))
    if IS_GRADIO_5 and environment.is_emulated():
        assert visit("ann").seen()["error"] == "Internal Gradio error"
        return

    assert [each["result"] for each in batch("ann", "bob", "cy")] == [["ann of 3"], ["bob of 3"], ["cy of 3"]]
    assert [each["error"] for each in batch("dee", "bad")] == ["Bad input."] * 2
    assert outcomes(manager) == ["ok", "ok", "ok", "error"]
    assert tokens_sent[1::2] == (["e30.e30.ann", "e30.e30.dee"] if environment.is_emulated() else [])


@pytest.mark.torch
@pytest.mark.everywhere
@pytest.mark.fake_gpu
def test_without_cuda_a_call_over_its_memory_is_stopped_and_cannot_retry(manager):
    def model(texts):
        with open("attempts", "a") as attempts:
            attempts.write(f"{len(texts)} ")
        grow(400)
        eventually(lambda: False)

    embed = run_recipe("Retrying smaller", {"4096": "50"}, model=model).embed
    with pytest.raises(MemoryLimitExceeded):
        embed(["a cat"] * 64)

    assert Path("attempts").read_text() == "64 "


def tiny_diffusion_pipeline():
    """Return a Stable Diffusion pipeline with a few random weights. Each of its steps takes 4 s."""
    from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

    small = {"block_out_channels": (4,), "norm_num_groups": 2, "layers_per_block": 1, "sample_size": 8}
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet = UNet2DConditionModel(**small, **blocks, cross_attention_dim=4, attention_head_dim=2)
    unet.register_forward_hook(lambda *_: CLOCK.jump(4))
    text = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    pipe = StableDiffusionPipeline(
        vae=AutoencoderKL(**small),
        text_encoder=CLIPTextModel(CLIPTextConfig(vocab_size=4, **text)),
        tokenizer=CLIPTokenizer(model_max_length=8),
        unet=unet,
        scheduler=DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    return pipe.to("cuda" if environment.is_emulated() else "cpu")


@pytest.mark.torch
@pytest.mark.everywhere
@pytest.mark.fake_gpu
@pytest.mark.filterwarnings("ignore")  # The libraries' own warnings pass through the emulator's frames.
def test_a_pipeline_that_runs_out_of_time_gives_its_image_and_the_next_runs_whole(serve, manager, clock):
    from PIL import Image

    visit = serve(run_recipe("A partial result at the deadline", pipe=tiny_diffusion_pipeline()))
    clock.stop()

    cut, whole = visit("a cat", 50).seen(), visit("a cat", 7).seen()

    assert [toast[2] for toast in cut["toasts"]] == ["Time ran out after 7 of 50 steps."]
    assert not whole["toasts"]
    for seen in (cut, whole):
        assert Image.open(seen["result"][0]["path"]).size == (8, 8)
    assert [(record.outcome, round(record.run_s)) for record in manager.recent_calls()] == [("ok", 28)] * 2


def talk(message, history):
    """Stream a reply. A story never ends."""
    if message == "fail":
        raise ValueError("a secret")
    yield "Once upon" if message == "story" else f"{len(history)} earlier messages"
    while message == "story":
        time.sleep(0.05)
        yield ""


@pytest.mark.everywhere
def test_a_chat_gives_what_it_had_said_and_the_reason_and_the_call_keeps_its_outcome(serve, manager, clock):
    visit = serve(run_recipe("A chat that survives a limit", model=talk))

    clock.stop()
    story = visit("story", None)
    messages = story.messages()
    story.messages = lambda: messages  # The response can be read only once.
    next(message for message in messages if message["msg"] == "process_generating")
    clock.advance(31)
    clock.resume()
    story, failure = story.seen(), visit("fail", None).seen()

    assert story["result"][0] == "Once upon (cut off)"
    assert "ran past its 30 s time limit" in story["toasts"][-1][2]
    assert failure["result"][0] == " (cut off)" and failure["toasts"] and "secret" not in str(failure)
    assert outcomes(manager) == ["time_limit", "error"]


@pytest.mark.everywhere
def test_closing_the_chats_stream_ends_its_call(manager):
    stream = run_recipe("A chat that survives a limit", model=talk).chat("story", [])
    assert next(stream) == "Once upon"

    stream.close()

    everything_comes_back(manager)
    assert outcomes(manager) == ["cancelled"]


@pytest.mark.browser
@pytest.mark.everywhere
def test_in_a_browser_the_chat_takes_a_message_after_each_limit(manager, launch, chromium, clock):
    from playwright.sync_api import expect, sync_playwright

    url = launch(run_recipe("A chat that survives a limit", model=talk).demo)
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium, args=offline) as browser,
    ):
        page = browser.new_page()
        page.set_default_timeout(60_000)
        page.goto(url)
        box, answers = page.get_by_role("textbox").first, page.get_by_test_id("bot")

        def say(message):
            box.fill(message)  # This waits for the box to be enabled.
            box.press("Enter")

        def shows(*replies):
            expect(answers).to_have_text(list(replies), timeout=60_000)

        clock.stop()
        say("story")
        shows("Once upon")
        clock.advance(31)
        clock.resume()
        page.get_by_text("ran past its 30 s time limit").wait_for()
        replies = ["Once upon (cut off)"]
        shows(*replies)

        if environment.is_emulated():
            manager.update_settings(functions={"generate": {"duration": 4000}})
            say("refused")
            page.get_by_text(re.compile("You have exceeded your .*quota")).wait_for()
            manager.update_settings(functions=None)
            replies.append("(cut off)")
            shows(*replies)

        say("hello")
        shows(*replies, f"{2 * len(replies)} earlier messages")


@pytest.mark.torch
@pytest.mark.zerogpu
@pytest.mark.fake_gpu
@pytest.mark.filterwarnings("ignore")  # torch's own warnings pass through the emulator's frames.
def test_a_model_that_is_compiled_at_import_serves_visitors_with_the_captured_shapes(manager, launch):
    import torch

    class Pipeline:
        transformer = torch.nn.Linear(2, 2).to("cuda")

        @torch.no_grad()
        def __call__(self, prompt):
            latents = torch.full((prompt.count(",") + 1, 2), float(len(prompt)), device="cuda")
            return SimpleNamespace(images=self.transformer(latents).tolist())

    pipe = Pipeline()
    expected = zerogpu_decorator(lambda: pipe("a cat").images[0])()

    app = run_recipe("Compiling ahead of time", pipe=pipe)
    url = launch(gr.Interface(app.draw, "text", "json", api_name="draw"))

    assert pipe.transformer.weight.numel() == 0
    assert Visit(url, "draw", "a cat").seen()["result"] == [pytest.approx(expected)]
    assert "error" in Visit(url, "draw", "a cat, a dog").seen()
    compiling = manager.recent_calls()[2]
    assert (compiling.function, compiling.outcome, compiling.requested_s) == (
        "compile_transformer",
        "ok",
        900,
    )
