"""A demo Space whose functions run with time and memory limits. It runs on ZeroGPU, a GPU or a CPU."""

import html
import os
import re
import time
import traceback
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from contextvars import copy_context
from itertools import pairwise
from threading import Thread
from typing import Any

import gradio as gr
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextIteratorStreamer

from gpu_dash import GPUContext, get_gpu_manager, routes, stats_tab, zerogpu_decorator

MODEL = os.environ.get("DEMO_MODEL") or "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = get_gpu_manager().get_device_string()
MAX_PROMPT_BYTES = 2000
ENDED_EARLY = "**⚠ No complete answer.**"

# Weights are loaded here, once. They do not count toward any call's memory limit.
try:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(DEVICE)
    chat_error = None
except Exception as error:
    print(f"{MODEL} could not be loaded: {error}")
    chat_error = f"Chat is off: `{MODEL}` could not be downloaded or loaded ({type(error).__name__})."
    chat_error += " Check the network, or name another model in `DEMO_MODEL`. The other tabs work without it."


def why_it_failed(error: Exception) -> str:
    """Return what the error's toast would have said, with the call's id if it has one, and with no tags."""
    if isinstance(error, gr.Error):
        return re.sub(r"<[^>]*>", "", error.message)
    traceback.print_exception(error)  # Any other error's text is not meant for visitors.
    return "The app had an error."


def prompt_bytes(messages: list[dict[str, str]]) -> int:
    return sum(len(message["content"].encode()) for message in messages)


def check_length(messages: list[dict[str, str]]) -> None:
    """Reject a prompt that could reach a limit. A rejection does not count against the app's health."""
    if prompt_bytes(messages) > MAX_PROMPT_BYTES:
        raise gr.Error("That message is too long for this demo. Send a shorter one.")


@zerogpu_decorator(priority="high", time_limit=45, memory_mb=1024, check=check_length)
def reply(messages: list[dict[str, str]], gpu_context: GPUContext) -> Generator[str, None, None]:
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
    """Stream a reply. If it fails, say why in the chat: an exception would leave the message box disabled."""
    if chat_error:
        yield chat_error
        return
    text = ""
    try:
        messages = [*earlier_turns(history)[-6:], {"role": "user", "content": message}]
        while len(messages) > 1 and prompt_bytes(messages) > MAX_PROMPT_BYTES:
            del messages[:2]
        with closing(reply(messages)) as stream:
            for text in stream:
                yield text
    except Exception as error:
        yield f"{text}\n\n{ENDED_EARLY} {why_it_failed(error)}".lstrip()


def earlier_turns(history: list[dict[str, Any]]) -> list[dict[str, str]]:
    """Return the questions that got an answer, each with the model's own words and without our note."""
    turns = []
    for question, answer in pairwise(history):
        words = text_of(answer["content"]).partition(ENDED_EARLY)[0].strip()
        if (question["role"], answer["role"]) == ("user", "assistant") and words:
            turns.append({"role": "user", "content": text_of(question["content"])})
            turns.append({"role": "assistant", "content": words})
    return turns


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
def render(size: int, steps: int, gpu_context: GPUContext) -> Any:
    return julia(size, steps, gpu_context.device)


# Any visitor can make this function and the later ones fail, so they are left out of the app's health.
@zerogpu_decorator(time_limit=20, memory_mb=1024, duration="auto", in_verdict=False)
def render_large(size: int, steps: int, gpu_context: GPUContext) -> Any:
    return julia(size, steps, gpu_context.device)


def draw(size: int = 768, steps: int = 200) -> Any:
    """Draw a fractal. Time grows with size and steps, and memory with size."""
    size, steps = int(size), int(steps)
    is_small = 0 < size <= 1024 and 0 < steps <= 2000 and size * size * steps <= 1024 * 1024 * 200
    return (render if is_small else render_large)(size, steps)


@zerogpu_decorator(priority="low", time_limit=2, memory_mb=256, in_verdict=False)
def too_slow(gpu_context: GPUContext) -> str:
    julia(512, 10**9, gpu_context.device)
    return "Finished, which should not happen."


@zerogpu_decorator(priority="low", time_limit=20, memory_mb=256, in_verdict=False)
def too_large(gpu_context: GPUContext) -> str:
    layers = []
    for _ in range(64):
        layers.append(torch.rand(2048, 2048, device=gpu_context.device))  # 16 MB each.
    return "It got all 1,024 MB: on a CPU, memory is not capped while other calls run. Try again."


def thumbnail(gpu_context: GPUContext) -> float:
    """Work for about a second, on any hardware, and return when the work began."""
    while gpu_context.elapsed_time < 1:
        julia(256, 20, gpu_context.device)
    return gpu_context.start_time


THUMBNAILS = {
    priority: zerogpu_decorator(
        thumbnail,
        priority=priority,
        time_limit=5,
        memory_mb=128,
        name=f"thumbnail_{priority}",
        in_verdict=False,
    )
    for priority in ("low", "normal", "high")
}


def burst() -> str:
    """Send nine calls, the lowest priority first, and report the order in which they end."""

    def send(number: int, priority: Any) -> str:
        sent_at = time.time()
        try:
            result = f"waited {THUMBNAILS[priority]() - sent_at:.1f} s"
        except Exception as error:
            result = f"failed. {html.unescape(why_it_failed(error))}"
        return f"#{number}, {priority} priority: {result}"

    with ThreadPoolExecutor(9) as senders:
        sent = []
        for number, priority in enumerate([*THUMBNAILS] * 3, start=1):
            # The copied context tells ZeroGPU which visitor is asking.
            sent.append(senders.submit(copy_context().run, send, number, priority))
            time.sleep(0.03)  # The calls then arrive in the order of their numbers.
        lines = [future.result() for future in as_completed(sent)]
    slots = get_gpu_manager().get_statistics()["max_concurrent"]
    rule = f"Up to {slots} run at once. Of those that wait, higher priorities go first."
    if slots is None:
        rule = "max_concurrent is not set, so none waits and priority has no effect."
    return "\n".join([f"Sent 9 calls, #1 to #9. {rule} They ended in this order:", *lines])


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
            button = gr.Button("Draw", variant="primary")
        button.click(draw, [size, steps], gr.Image(label="Julia set", height=480), api_name="render")
    with gr.Tab("Try the limits"):
        with gr.Row():
            slow = gr.Button("Go over time (2 s limit)")
            large = gr.Button("Go over memory (256 MB limit)")
            many = gr.Button("Send a burst of 9 calls")
        outcome = gr.Textbox(label="Result", interactive=False, lines=2, max_lines=30)
        slow.click(too_slow, outputs=outcome)
        large.click(too_large, outputs=outcome)
        many.click(burst, outputs=outcome)
    stats_tab(public=True)

demo.queue(max_size=32)  # On ZeroGPU, the default queue holds only one waiting visitor.

if __name__ == "__main__":
    demo.launch(app_kwargs={"routes": routes()})  # For Prometheus and health checks.
