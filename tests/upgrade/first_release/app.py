"""An app that was written for the first release. Do not bring it up to date: it has to work as it is."""

import asyncio
import math
import os
import time
from datetime import timedelta

import gradio as gr

import gpu_dash
from gpu_dash import GPUResourceManager, Settings, current_context, get_gpu_manager, zerogpu_decorator

manager = get_gpu_manager()
side = GPUResourceManager(False, True, 1, settings=Settings(home="side", archive_dir="", webhook_url=""))


def has_prompt(prompt):
    if not prompt:
        raise gr.Error("Write a prompt first.")


@zerogpu_decorator(priority="low", time_limit=math.inf, check=has_prompt, name="render", enable_queue=True)
def draw(prompt, gpu_context):
    if prompt == "raise":
        raise ValueError("a bad prompt")
    if prompt == "mark":
        gpu_context.mark_failed("a blank image")
    return {
        "prompt": prompt,
        "device": [gpu_context.device, gpu_context.device_id, gpu_context.is_gpu],
        "limits": [gpu_context.priority, gpu_context.memory_allocated],
        "time_limit": round(gpu_context.elapsed_time + gpu_context.remaining_time, -1),
        "has_started": gpu_context.start_time <= time.time(),
        "cancelled": gpu_context.cancelled,
        "batch_size": gpu_context.batch_size(8),
        "graphed": gpu_context.graphed(abs)(-1),
        "is_current": current_context() is gpu_context,
    }


@zerogpu_decorator(duration=timedelta(seconds=20), size="large")
def spell(word):
    yield from word


@zerogpu_decorator(duration=lambda word: len(word))
async def shout(word):
    await asyncio.sleep(0)
    return word.upper()


@zerogpu_decorator(isolate=True, memory_mb=512)
def isolated(code):
    if code:
        os._exit(code)
    return "apart"


@zerogpu_decorator(time_limit=0.05)
def hang():
    while True:
        time.sleep(0.01)


@zerogpu_decorator(manager=side)
def cancel_itself():
    (call,) = side.get_statistics()["calls"]
    side.cancel(call["id"])
    while True:
        time.sleep(0.01)


def caught(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except gpu_dash.GPUDashError as error:
        return [type(error).__name__, isinstance(error, gr.Error)]


def reserve(**options):
    with side.acquire_resources("high", 64, **options) as context:
        return [side.get_device_string(context), side.get_statistics()["active_priorities"]]


def errors():
    return {
        "time limit": caught(hang),
        "crash": caught(isolated, 3),
        "cancel": caught(cancel_itself),
        "no GPU": caught(reserve, cpu_fallback=False),
        "CPU": caught(reserve, wait=0),
        "bad option": caught(zerogpu_decorator, priority="urgent"),
        "bad change": caught(manager.update_settings, retention_days=1),
        "good change": side.update_settings(max_wait_s="10s").max_wait_s,
    }


def state():
    calls = [[c.function, c.outcome, c.priority, c.source, c.error_type] for c in manager.recent_calls(100)]
    return {"calls": calls[::-1], "statistics": manager.get_statistics()}


with gr.Blocks() as demo:
    with gr.Tab("App"):
        text, result = gr.Textbox(), gr.JSON()
        gr.Button().click(draw, text, result, api_name="draw")
        gr.Button().click(spell, text, text, api_name="spell")
        gr.Button().click(shout, text, text, api_name="shout")
        gr.Button().click(isolated, gr.Number(precision=0), text, api_name="isolated")
        gr.Button().click(errors, None, result, api_name="errors")
        gr.Button().click(state, None, result, api_name="state")
    gpu_dash.stats_tab("Health", public=True)

demo.launch(app_kwargs={"routes": gpu_dash.routes()})
