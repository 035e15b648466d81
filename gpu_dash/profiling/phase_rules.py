"""Names the phase that a call is in, from the library functions on its stack."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

DOWNLOADING = "downloading"
LOADING = "loading weights"
FREEING = "freeing memory"
WRITING_VIDEO = "writing video"
WRITING_AUDIO = "writing audio"
WRITING_IMAGES = "writing images"

_IN_PIPELINE = "in a diffusers pipeline"
_IN_MODULE = "in a torch module"
_MOVING = "moving a module"

_RULES = (
    (DOWNLOADING, r"huggingface_hub\..*:(hf_hub_download|snapshot_download|http_get|xet_get)"),
    (DOWNLOADING, r"torch\.hub:download_url_to_file|urllib\.request:(urlopen|urlretrieve)"),
    (DOWNLOADING, r"(requests\.api|httpx\._api):get"),
    (LOADING, r".*:(from_pretrained|from_single_file|load_state_dict|load_lora_weights|load_(ip_)?adapter)"),
    (LOADING, r"torch\.(serialization|hub|jit\._serialization):load|safetensors\..*:load(_file|_model)?"),
    (
        LOADING,
        r"transformers\.pipelines:pipeline|whisper:load_model|onnxruntime\..*:_create_inference_session",
    ),
    (FREEING, r"torch\.(cuda|accelerator)\.memory:empty_cache"),
    (WRITING_VIDEO, r"diffusers\..*:(export_to_video|export_to_gif|encode_video)|.*:write_video(file)?"),
    (WRITING_VIDEO, r"imageio\..*:(mimwrite|append_data)|imageio\.plugins\.(ffmpeg|pyav):(write|_?close)"),
    (WRITING_AUDIO, r"(soundfile|scipy\.io\.wavfile):write|wave:writeframes(raw)?|torchaudio(\..*)?:save"),
    (WRITING_AUDIO, r"pydub\.audio_segment:export"),
    (
        WRITING_IMAGES,
        r"PIL\.Image:save|imageio\..*:imwrite|torchvision\..*:(save_image|write_png|write_jpeg)",
    ),
    (WRITING_IMAGES, r"matplotlib\.figure:savefig"),
    ("text encoder", r"diffusers\..*:(_?encode_prompt|_get_\w*prompt_embeds)"),
    ("image encoder", r"diffusers\..*:_?encode_image"),
    ("safety checker", r"diffusers\..*:run_safety_checker"),
    ("VAE", r"diffusers\.models\.autoencoders\..*"),
    ("prefill", r"transformers\.generation\.utils:(_prefill|_prepare_encoder_decoder_kwargs_for_generation)"),
    ("decoding", r"transformers\.generation\.utils:(_sample|_beam_search|_assisted_decoding)"),
    ("denoising", r"diffusers\.(models\.(unets|transformers|controlnets)|schedulers)\..*"),
    (_IN_PIPELINE, r"diffusers\.pipelines\..*:__call__"),
    (_IN_MODULE, r"torch\.nn\.modules\.module:_call_impl"),
    (_MOVING, r"torch\.nn\.modules\.module:_apply"),
)
"""Each tag, and a pattern for "module:function". If a stack has several tags, the earlier one wins."""
_UNSPLIT_GENERATION = "prefill and decoding"
_PHASES = (*(tag for tag, _ in _RULES if tag not in (_IN_PIPELINE, _IN_MODULE, _MOVING)), _UNSPLIT_GENERATION)
_ANY_RULE = re.compile("|".join(f"(?P<_{number}>{rule})" for number, (_, rule) in enumerate(_RULES)))

_C_CALLS = ((FREEING, "gc.collect("), (WRITING_IMAGES, "cv2.imwrite("))
"""A function that is written in C has no frame, so it is found in the source of the line that calls it."""


def tag_of_function(module: str, name: str, module_globals: Mapping[str, object]) -> str | None:
    """Return what a library's function tells about the phase, if anything."""
    if (match := _ANY_RULE.fullmatch(f"{module}:{name}")) is None:
        return None
    tag = _RULES[int(str(match.lastgroup)[1:])][0]
    if tag == "decoding" and not hasattr(module_globals.get("GenerationMixin"), "_prefill"):
        return _UNSPLIT_GENERATION  # Before transformers 5, one function does both.
    return tag


def phase_of(tags: Collection[str], source: str) -> str | None:
    """Return the phase of a stack with these tags. `source` is the app's innermost line in it."""
    if (phase := next((phase for phase in _PHASES if phase in tags), None)) is not None:
        return phase
    if _IN_PIPELINE in tags:  # A compiled denoiser has none of diffusers' own frames.
        return "denoising" if _IN_MODULE in tags else None
    if _MOVING in tags and _IN_MODULE not in tags:
        return LOADING
    code = source.partition("#")[0]
    return next((phase for phase, call in _C_CALLS if call in code), None)
