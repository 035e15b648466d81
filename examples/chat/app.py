"""A streaming chat. The Stop button and the time limit also stop the thread that runs `generate`."""

from collections.abc import Iterator
from threading import Thread
from typing import Any

import gradio as gr
from transformers import AutoModelForCausalLM, AutoTokenizer, TextIteratorStreamer

from gpu_dash import get_gpu_manager, stats_tab, zerogpu_decorator

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32").to(get_gpu_manager().get_device_string())


def text_of(content: str | list[dict[str, str]]) -> str:
    """Return the text of a past message, which Gradio gives as a string or as a list of parts."""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


@zerogpu_decorator(duration=45, time_limit=40, memory_mb=2048)
def chat(message: str, history: list[dict[str, Any]]) -> Iterator[str]:
    turns = [{"role": turn["role"], "content": text_of(turn["content"])} for turn in history]
    turns.append({"role": "user", "content": message})
    inputs = tokenizer.apply_chat_template(
        turns, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    ).to(model.device)
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    Thread(target=model.generate, kwargs={**inputs, "streamer": streamer, "max_new_tokens": 512}).start()
    reply = ""
    for piece in streamer:
        reply += piece
        yield reply


demo = gr.ChatInterface(chat)
with demo:
    stats_tab()

if __name__ == "__main__":
    demo.queue(max_size=32).launch()
