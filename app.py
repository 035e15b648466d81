"""A demo Space whose functions run with time and memory limits. It runs on ZeroGPU, a GPU or a CPU."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextvars import copy_context
from threading import Thread
from typing import Any

import gradio as gr
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextIteratorStreamer

from gpu_dash import GPUContext, GPUDashError, get_gpu_manager, routes, stats_tab, zerogpu_decorator

MODEL = os.environ.get("DEMO_MODEL") or "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = get_gpu_manager().get_device_string()

# Weights are loaded here, once. They do not count toward any call's memory limit.
try:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(DEVICE)
    chat_error = None
except Exception as error:
    print(f"{MODEL} could not be loaded: {error}")
    chat_error = f"Chat is off: `{MODEL}` could not be downloaded or loaded ({type(error).__name__})."
    chat_error += " Check the network, or name another model in `DEMO_MODEL`. The other tabs work without it."


@zerogpu_decorator(priority="high", time_limit=45, memory_mb=1024)
def reply(messages: list[dict[str, str]], gpu_context: GPUContext) -> Iterator[str]:
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    ).to(gpu_context.device)
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    Thread(target=model.generate, kwargs={**prompt, "max_new_tokens": 128, "streamer": streamer}).start()
    text = ""
    for piece in streamer:
        text += piece
        yield text


def chat(message: str, history: list[dict[str, Any]]) -> Iterator[str]:
    if chat_error:
        yield chat_error
        return
    earlier = [{"role": turn["role"], "content": text_of(turn["content"])} for turn in history[-6:]]
    yield from reply([*earlier, {"role": "user", "content": message}])


def text_of(content: str | list[dict[str, str]]) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def julia(size: int, steps: int, device: str) -> Any:
    """Return an image of a Julia set, shaded by how long each point takes to escape."""
    axis = torch.linspace(-1.45, 1.45, size, device=device)
    x, y = axis.repeat(size, 1), axis[:, None].repeat(1, size)
    stay = torch.zeros_like(x)
    for _ in range(steps):
        x, y = (x * x - y * y - 0.7269).clamp(-9, 9), (2 * x * y + 0.1889).clamp(-9, 9)
        stay += (-(x * x + y * y)).clamp(min=-30).exp()
    shade = (stay / stay.max()).sqrt()[..., None]
    colour = shade ** torch.tensor([1.3, 2.2, 0.6], device=device) * torch.tensor(
        [420, 400, 230], device=device
    )
    return colour.clamp(0, 255).byte().cpu().numpy()


@zerogpu_decorator(time_limit=20, memory_mb=1024, duration="auto")
def render(size: int = 768, steps: int = 200, *, gpu_context: GPUContext) -> Any:
    """Draw a fractal. Time grows with size and steps, and memory with size."""
    return julia(int(size), int(steps), gpu_context.device)


@zerogpu_decorator(priority="low", time_limit=2, memory_mb=256)
def too_slow(gpu_context: GPUContext) -> str:
    julia(512, 10**9, gpu_context.device)
    return "Finished, which should not happen."


@zerogpu_decorator(priority="low", time_limit=20, memory_mb=256)
def too_large(gpu_context: GPUContext) -> str:
    layers = []
    for _ in range(64):
        layers.append(torch.rand(2048, 2048, device=gpu_context.device))  # 16 MB each.
    return "It got all 1,024 MB: on a CPU, memory is not capped while other calls run. Try again."


def thumbnail(gpu_context: GPUContext) -> None:
    """Work for about a second, on any hardware."""
    while gpu_context.elapsed_time < 1:
        julia(256, 20, gpu_context.device)


THUMBNAILS = {
    p: zerogpu_decorator(thumbnail, priority=p, time_limit=5, memory_mb=128, name=f"thumbnail_{p}")
    for p in ("low", "normal", "high")
}


def burst() -> str:
    """Send nine calls at once, three of each priority, and report the order in which they finish."""

    def send(priority: Any) -> str:
        try:
            THUMBNAILS[priority]()
        except (GPUDashError, gr.Error):
            priority += " (failed)"
        return str(priority)

    with ThreadPoolExecutor(9) as senders:
        # The copied context tells ZeroGPU which visitor is asking.
        sent = [senders.submit(copy_context().run, send, p) for p in THUMBNAILS for _ in range(3)]
        order = [future.result() for future in as_completed(sent)]
    return f"Sent three each of low, normal and high. They ended in this order: {', '.join(order)}."


with gr.Blocks(title="gpu_dash", analytics_enabled=False) as demo:
    gr.Markdown(
        "# gpu_dash\nEvery call here runs with time and memory limits. Try a few, then open **Stats**."
    )
    with gr.Tab("Chat"):
        gr.Markdown(chat_error or f"Streaming from `{MODEL}`.")
        gr.ChatInterface(chat, examples=["Why is the sky blue?"], cache_examples=False, api_name="chat")
    with gr.Tab("Render"), gr.Row():
        with gr.Column():
            size = gr.Slider(64, 4096, value=768, step=64, label="Size (pixels)")
            steps = gr.Slider(10, 2000, value=200, step=10, label="Steps")
            draw = gr.Button("Draw", variant="primary")
        draw.click(render, [size, steps], gr.Image(label="Julia set", height=480), api_name="render")
    with gr.Tab("Try the limits"):
        with gr.Row():
            slow = gr.Button("Go over time (2 s limit)")
            large = gr.Button("Go over memory (256 MB limit)")
            many = gr.Button("Send a burst of 9 calls")
        outcome = gr.Textbox(label="Result", interactive=False)
        slow.click(too_slow, outputs=outcome)
        large.click(too_large, outputs=outcome)
        many.click(burst, outputs=outcome)
    stats_tab(public=True)

demo.queue(max_size=32)  # On ZeroGPU, the default queue holds only one waiting visitor.

if __name__ == "__main__":
    demo.launch(app_kwargs={"routes": routes()})  # For Prometheus and health checks.
