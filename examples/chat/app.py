"""A streaming chat. The Stop button and the time limit also stop the thread that runs `generate`."""

from gpu_dash import get_gpu_manager, stats_tab, zerogpu_decorator  # isort: split

import re
import traceback
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import pairwise
from threading import Thread
from typing import Any

import gradio as gr
from transformers import AutoModelForCausalLM, AutoTokenizer, TextIteratorStreamer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENDED_EARLY = "**⚠ No complete answer.**"

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32").to(get_gpu_manager().get_device_string())


def text_of(content: str | list[dict[str, str]]) -> str:
    """Return the text of a past message, which Gradio gives as a string or as a list of parts."""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def earlier_turns(history: list[dict[str, Any]]) -> list[dict[str, str]]:
    """Return the questions that got an answer, each with the model's own words and without our note."""
    turns = []
    for question, answer in pairwise(history):
        words = text_of(answer["content"]).partition(ENDED_EARLY)[0].strip()
        if (question["role"], answer["role"]) == ("user", "assistant") and words:
            turns.append({"role": "user", "content": text_of(question["content"])})
            turns.append({"role": "assistant", "content": words})
    return turns


def why_it_failed(error: Exception) -> str:
    """Return what the error's toast would have said, with the call's id if it has one, and with no tags."""
    if isinstance(error, gr.Error):
        return re.sub(r"<[^>]*>", "", error.message)
    traceback.print_exception(error)  # Any other error's text is not meant for visitors.
    return "The app had an error."


@zerogpu_decorator(duration=45, time_limit=40, memory_mb=2048, name="chat")
def generate(turns: list[dict[str, str]]) -> Generator[str, None, None]:
    inputs = tokenizer.apply_chat_template(
        turns, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    ).to(model.device)
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    Thread(target=model.generate, kwargs={**inputs, "streamer": streamer, "max_new_tokens": 512}).start()
    reply = ""
    for piece in streamer:
        reply += piece
        yield reply


def chat(message: str, history: list[dict[str, Any]]) -> Iterator[str]:
    """Stream a reply. If it fails, say why in the chat: an exception would leave the message box disabled.

    The error is caught outside the decorated function, so the call is recorded with its true outcome.
    """
    reply = ""
    try:
        with closing(generate([*earlier_turns(history), {"role": "user", "content": message}])) as stream:
            for reply in stream:
                yield reply
    except Exception as error:
        yield f"{reply}\n\n{ENDED_EARLY} {why_it_failed(error)}".lstrip()


demo = gr.ChatInterface(chat)
with demo:
    stats_tab()

if __name__ == "__main__":
    demo.queue(max_size=32).launch()
