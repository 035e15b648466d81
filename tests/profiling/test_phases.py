"""Phases are found from the stack of real pipelines. The hooks here only make each part take a known time."""

import gc
import http.server
import io
import threading
import wave

import pytest
from support.profiles import current_profiler, explained, rounded_phases, seconds_by_source, spend

from gpu_dash import zerogpu_decorator
from gpu_dash.profiling import phase_rules


def takes(module, seconds):
    module.register_forward_pre_hook(lambda *_: spend(seconds))


class SlowFile(io.BytesIO):
    def write(self, data):
        if not self.tell():
            spend(1)
        return super().write(data)


@pytest.fixture
def language_model():
    transformers = pytest.importorskip("transformers")
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **shape)).eval()


@pytest.mark.torch
def test_a_diffusers_pipeline_has_its_text_encoder_denoising_and_vae(manager):
    diffusers, transformers = pytest.importorskip("diffusers"), pytest.importorskip("transformers")
    small = {"block_out_channels": (8,), "norm_num_groups": 4, "layers_per_block": 1}
    text = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    words = {"<|startoftext|>": 0, "<|endoftext|>": 1, "a</w>": 2}
    pipeline = diffusers.StableDiffusionPipeline(
        unet=diffusers.UNet2DConditionModel(
            sample_size=8,
            down_block_types=("CrossAttnDownBlock2D",),
            up_block_types=("CrossAttnUpBlock2D",),
            cross_attention_dim=8,
            attention_head_dim=2,
            **small,
        ),
        vae=diffusers.AutoencoderKL(**small),
        text_encoder=transformers.CLIPTextModel(
            transformers.CLIPTextConfig(vocab_size=3, bos_token_id=0, eos_token_id=1, **text)
        ),
        tokenizer=transformers.CLIPTokenizer(vocab=words, merges=[], model_max_length=8),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    takes(pipeline.text_encoder, 1)
    takes(pipeline.unet.conv_in, 2)
    takes(pipeline.vae.decoder, 3)

    @zerogpu_decorator
    def draw():
        (image,) = pipeline("a", num_inference_steps=2, guidance_scale=1).images
        image.save(SlowFile(), "PNG")
        diffusers.utils.export_to_gif([image], type("Named", (SlowFile,), {"name": "a.gif"})())

    draw()
    expected = {"text encoder": 1, "denoising": 4, "VAE": 3, "writing images": 1, "writing video": 1}
    assert [*rounded_phases(explained(manager)).items()] == [*expected.items()]

    # A compiled denoiser replaces `forward`, and so has none of diffusers' own frames.
    pipeline.unet.forward = lambda sample, *args, **kwargs: (spend(0.5) or sample,)
    draw()
    assert rounded_phases(explained(manager))["denoising"] == 1


@pytest.mark.torch
@pytest.mark.everywhere
def test_generation_on_a_helper_thread_has_its_prefill_and_decoding(decorate, manager, language_model):
    import torch
    from transformers import TextIteratorStreamer

    class Digits:
        def decode(self, tokens, **options):
            return "1 " * len(tokens)

    language_model.register_forward_pre_hook(lambda *_: spend(1))

    @decorate
    def chat():
        streamer = TextIteratorStreamer(Digits())
        options = {"inputs": torch.ones(1, 4).long(), "max_new_tokens": 4, "min_new_tokens": 4}
        threading.Thread(target=language_model.generate, kwargs=options | {"streamer": streamer}).start()
        yield from streamer

    assert list(chat())
    assert rounded_phases(explained(manager)) == {"prefill": 1, "decoding": 3}


def test_older_transformers_has_one_phase_for_both():
    tag = phase_rules.tag_of_function("transformers.generation.utils", "_sample", {"GenerationMixin": object})
    assert phase_rules.phase_of([tag], "") == "prefill and decoding"


@pytest.mark.torch
def test_loading_and_moving_weights(manager, language_model):
    import torch

    language_model.save_pretrained("model")

    class Slow(type(language_model)):
        def post_init(self):
            spend(2)
            super().post_init()

    @zerogpu_decorator
    def load():
        model = Slow.from_pretrained("model")
        model.lm_head._apply(lambda weight: spend(1) or weight)
        torch.zeros(1).to("cpu") + (spend(4) or 0)

    load()
    assert rounded_phases(explained(manager)) == {"loading weights": 3}


def test_a_download_from_the_hub(manager):
    from huggingface_hub import hf_hub_download

    profilers = []

    class SlowHub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            for header in {"X-Repo-Commit": "0" * 40, "ETag": "1", "Content-Length": "1"}.items():
                self.send_header(*header)
            self.end_headers()

        def do_GET(self):
            if self.path.endswith("weights.bin"):
                spend(2, profilers[0])
            self.do_HEAD()
            self.wfile.write(b"1")

    @zerogpu_decorator
    def download(url):
        profilers.append(current_profiler())
        hf_hub_download("a/b", "weights.bin", endpoint=url, cache_dir="cache", token=False)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), SlowHub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            download(f"http://127.0.0.1:{server.server_port}")
        finally:
            server.shutdown()
    assert rounded_phases(explained(manager)) == {"downloading": 2}


def test_writing_audio_and_collecting_garbage(manager):
    @zerogpu_decorator
    def work():
        with wave.open(SlowFile(), "wb") as sound:
            sound.setparams((1, 2, 8000, 0, "NONE", ""))
            sound.writeframes(b"00")
        profiler, gate = current_profiler(), threading.Lock()
        gate.acquire()
        threading.Thread(
            target=lambda: (spend(2, profiler), gate.release()), name="gpu-dash-not-a-helper"
        ).start()
        gate.acquire() and gc.collect(0)  # C code, which has no frame.

    work()
    found = explained(manager)
    assert rounded_phases(found) == {"writing audio": 1, "freeing memory": 2}
    assert sorted(seconds_by_source(found).values()) == [1, 2]


def test_a_comment_is_not_a_call():
    assert phase_rules.phase_of([], "sleep(1)  # not gc.collect()") is None
    assert phase_rules.phase_of([], "gc.collect()  # slow") == "freeing memory"
