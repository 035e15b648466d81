"""The ways in which Spaces use `spaces.GPU`. Each case is built with whichever decorator it is given.

A case's `records` are the outcomes that our decorator must record. Its other keywords are part of what the
visitor must see, so that two equal failures do not pass.
"""

from __future__ import annotations

import asyncio
import functools
import queue
import threading
import time
from datetime import timedelta
from typing import TYPE_CHECKING

import gradio as gr
import pytest

if TYPE_CHECKING:
    from gpu_dash import GPUContext

HANDLERS, APPS = [], []
PAUSE = 0.3  # Gradio sends only the latest progress, a few times a second.


def handler(records=("ok",), **expected):
    """Add a case that returns a handler from text to text. All such cases share one server."""

    def add(build):
        HANDLERS.append(pytest.param(build, list(records), expected, id=build.__name__))

    return add


def app(*marks, api="run", data=("hi",), records=("ok",), **expected):
    """Add a case that returns a whole app, which gets a server of its own."""

    def add(build):
        APPS.append(pytest.param(build, api, data, list(records), expected, id=build.__name__, marks=marks))

    return add


def blocks(function):
    with gr.Blocks() as demo:
        gr.Button().click(function, gr.Textbox(), gr.Textbox(), api_name="run")
    return demo


def shout(text: str) -> str:
    """Make text loud.

    Args:
        text: What to say.
    """
    return text.upper()


def repeat(times, text):
    return text * times


@handler(result=["HI"])
def bare(gpu):
    return gpu(shout)


@handler(result=["HI"])
def numeric_duration_and_size(gpu):
    return gpu(duration=5, size="xlarge")(lambda text: text.upper())


@handler(result=["HI"])
def timedelta_and_legacy_enable_queue(gpu):
    return gpu(duration=timedelta(seconds=5), enable_queue=True)(lambda text: text.upper())


@handler(result=["HI!"], records=["ok", "ok"])
def stored_decorator_and_plain_handler(gpu):
    decorator = gpu(duration=5)
    first, second = decorator(lambda text: text.upper()), decorator(lambda text: text + "!")
    return lambda text: second(first(text))


@app(api=0, result=["hihi"])
def partial_with_no_name(gpu):
    with gr.Blocks() as demo:
        gr.Button().click(gpu(functools.partial(repeat, 2)), gr.Textbox(), gr.Textbox())
    return demo


@handler(result=["hi True"], progress=["half"])
def callable_duration_with_progress(gpu):
    @gpu(duration=lambda text, progress: len(text) + 3)
    def run(text, progress=gr.Progress()):  # noqa: B008
        progress(0.5, desc="half")
        time.sleep(PAUSE)
        return f"{text} {isinstance(progress, gr.Progress)}"

    return run


@handler(result=["hi"], progress=["steps"])
def progress_from_tqdm(gpu):
    @gpu
    def run(text, progress=gr.Progress(track_tqdm=True)):  # noqa: B008
        from tqdm import tqdm

        for _ in tqdm(range(2), desc="steps"):
            time.sleep(PAUSE)
        return text

    return run


@handler(result=["hi"], progress=["outer", "inner"])
def progress_that_a_plain_handler_is_iterating(gpu):
    @gpu
    def step(progress):
        progress(0.5, desc="inner")
        time.sleep(PAUSE)

    def run(text, progress=gr.Progress()):  # noqa: B008
        for _ in progress.tqdm((number for number in range(1)), desc="outer", total=1):
            step(progress)
        return text

    return run


@handler(toasts=[("info", "Info", "one"), ("warning", "Mind", "two")])
def toasts(gpu):
    return gpu(lambda text: (gr.Info("one"), gr.Warning("two", title="Mind"), text)[2])


@handler(result=["hi2"], toasts=[("info", "Info", "between")])
def generator(gpu):
    @gpu
    def run(text):
        for number in range(3):
            yield f"{text}{number}"
        gr.Info("between")

    return run


@handler(result=["hi"])
def generator_fed_by_a_thread(gpu):
    @gpu
    def run(text):
        pieces, said = queue.Queue(), ""
        threading.Thread(target=lambda: [pieces.put(piece) for piece in [*text, None]]).start()
        for piece in iter(pieces.get, None):
            yield (said := said + piece)

    return run


@handler(error="Too short.", title="Input", records=["error"])
def input_checked_inside(gpu):
    @gpu
    def run(text):
        raise gr.Error("Too short.", title="Input", print_exception=False)

    return run


@handler(items=[["hi"]], records=["error"])
def generator_that_raises(gpu):
    @gpu
    def run(text):
        yield text
        raise ValueError("secret")

    return run


@handler(result=["Error: division by zero"])
def error_returned_as_output(gpu):
    @gpu
    def run(text):
        try:
            return 1 / 0
        except ZeroDivisionError as error:
            return f"Error: {error}"

    return run


class Greeter:
    def __init__(self):
        self.greeting = "hello"

    def address(self, text: str, request: gr.Request) -> str:
        return f"{text} {request.client.host}"

    __call__ = address


@handler(result=["hello hi"])
def method_with_callable_duration(gpu):
    Greeter.greet = gpu(duration=lambda self, text: len(self.greeting))(
        lambda self, text: f"{self.greeting} {text}"
    )
    return Greeter().greet


@handler(result=["hi 127.0.0.1"])
def bound_method_with_request(gpu):
    return gpu(Greeter().address)


@app(pytest.mark.torch, result=["False False"], records=["ok", "ok"])
def torch_decorators_above_and_below(gpu):
    import torch

    below = gpu(torch.inference_mode()(lambda: torch.is_grad_enabled()))
    above = torch.no_grad()(gpu(lambda: bool(torch.ones(2).requires_grad)))
    return blocks(lambda text: f"{below()} {above()}")


@handler(result=["hi"])
def closure_decorated_per_request(gpu):
    return lambda text: gpu(lambda: text)()


@app(result=["WARM hi"], records=["ok", "ok"], toasts=[("info", "Info", "hi")])
def call_at_import(gpu):
    loud = gpu(lambda text: text.upper())
    warm = loud("warm")
    return blocks(gpu(lambda text: (gr.Info(text), f"{warm} {text}")[1]))


@handler(result=["HI"])
def nested_calls(gpu):
    inner, letters = gpu(lambda text: text.upper()), gpu(lambda text: (yield from text))
    return gpu(lambda text: "".join(letters(inner(text))))


@handler(result=["args call function kwargs name self task"])
def arguments_with_any_name(gpu):
    names = ("self", "function", "args", "kwargs", "task", "call", "name")
    inner = gpu(duration=5)(lambda **given: " ".join(sorted(given)))
    return lambda text: inner(**dict.fromkeys(names))


@handler(result=["hi 127.0.0.1"])
def postponed_annotations_with_gpu_context(gpu):
    def theirs(text: str, request: gr.Request) -> str:
        return f"{text} {request.client.host}"

    @functools.wraps(theirs, assigned=("__name__",))
    def ours(text: str, gpu_context: GPUContext, request: gr.Request) -> str:
        assert gpu_context.priority == "normal"
        return theirs(text, request)

    del ours.__wrapped__
    return gpu(ours if gpu.is_ours else theirs)


@handler(result=["HI"], toasts=[("info", "Info", "awake")])
def async_function(gpu):
    async def run(text: str) -> str:
        await asyncio.sleep(0.01)
        gr.Info("awake")
        return text.upper()

    return gpu(run) if gpu.is_ours else run  # spaces.GPU refuses it on ZeroGPU.


@handler(result=["hi2"])
def async_generator(gpu):
    async def run(text: str):
        for number in range(3):
            yield await asyncio.sleep(0.01, f"{text}{number}")

    return gpu(run) if gpu.is_ours else run


@handler(result=[{"__type__": "update", "value": "hi", "visible": False}])
def component_as_result(gpu):
    return gpu(lambda text: gr.Textbox(value=text, visible=False))


@app(result=["A"], data=("a",), records=["ok"] * 3)
def interface_with_cached_examples(gpu):
    return gr.Interface(
        gpu(shout),
        gr.Textbox(label="Text"),  # On ZeroGPU, spaces.GPU loses the default label, which we keep.
        "text",
        examples=["a", "b"],
        cache_examples=True,
        api_name="run",
        flagging_mode="never",
    )


@app(api="chat", data=("hi", []), result=["hi", None])
def chat_interface(gpu):
    @gpu
    def reply(message, history):
        """Say it back."""
        for end in range(len(message)):
            yield message[: end + 1]

    return gr.ChatInterface(reply, api_name="chat")


@app(api="load_example", data=(0,), result=["A"])
def examples_run_on_click(gpu):
    with gr.Blocks() as demo:
        boxes = gr.Textbox(), gr.Textbox()
        gr.Examples(["a"], *boxes, gpu(shout), cache_examples=True, api_name="load_example")
    return demo
