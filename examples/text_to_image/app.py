"""Text to image with diffusers. The variable MODEL names another model on the Hub, or a folder."""

# gpu_dash comes first, because importing diffusers touches CUDA.
from gpu_dash import get_gpu_manager, stats_tab, zerogpu_decorator  # isort: split

import os

import gradio as gr
import torch
from diffusers import DiffusionPipeline
from PIL import Image

MODEL = os.getenv("MODEL", "SimianLuo/LCM_Dreamshaper_v7")

# The weights stay in float32. A larger model needs `dtype=torch.bfloat16`, which is slow on most CPUs.
pipe = DiffusionPipeline.from_pretrained(MODEL).to(get_gpu_manager().get_device_string())


def has_prompt(prompt: str | None, *other_arguments: object) -> None:
    if not prompt or prompt.isspace():
        raise gr.Error("Write a prompt first.")


@zerogpu_decorator(duration=30, time_limit=60, check=has_prompt)
def generate(
    prompt: str,
    seed: int,
    steps: int,
    size: int,
    progress: gr.Progress = gr.Progress(track_tqdm=True),  # noqa: B008
) -> Image.Image:
    generator = torch.Generator().manual_seed(seed)
    result = pipe(prompt, num_inference_steps=steps, width=size, height=size, generator=generator)
    return result.images[0]


with gr.Blocks() as demo:
    with gr.Tab("Text to image"):
        prompt = gr.Textbox(label="Prompt", submit_btn="Generate")
        with gr.Row():
            seed = gr.Slider(0, 9999, 0, step=1, label="Seed")
            steps = gr.Slider(1, 8, 4, step=1, label="Steps")
            size = gr.Slider(256, 768, 512, step=64, label="Size")
        image = gr.Image(label="Image")
        gr.Examples(["A lighthouse at dusk, oil painting", "A red fox in the snow, photograph"], prompt)
        prompt.submit(generate, [prompt, seed, steps, size], image)
    stats_tab()

if __name__ == "__main__":
    demo.queue(max_size=32).launch()
