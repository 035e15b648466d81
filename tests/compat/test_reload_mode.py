"""Gradio's reload mode, with the package beside the app, where Gradio imports it again at each save."""

import os
import re
import shutil
import sys
from pathlib import Path

import httpx
from support.processes import ROOT, app_url, serving
from support.waiting import eventually

APP = """
import contextlib, threading
import gradio as gr
import gpu_dash
from gpu_dash import get_gpu_manager, routes, stats_tab, zerogpu_decorator

def fail_five_times():
    for _ in range(5):
        with contextlib.suppress(TypeError):
            zerogpu_decorator(len)(0)
    writers = sum(thread.name == "gpu-dash-history" for thread in threading.enumerate())
    return [VERSION, gpu_dash.__file__, writers, get_gpu_manager().get_statistics()["total_requests"]]

with gr.Blocks() as demo:
    gr.Button(f"version {VERSION}").click(fail_five_times, None, gr.JSON(), api_name="work", queue=False)
    stats_tab()

if __name__ == "__main__":
    demo.launch(app_kwargs={"routes": routes()})
"""


def test_one_engine_serves_every_version_of_the_app():
    app = Path("app.py")
    app.write_text(f"VERSION = 0{APP}")
    shutil.copytree(ROOT / "gpu_dash", "gpu_dash", ignore=shutil.ignore_patterns("__pycache__"))
    # What `gradio app.py` starts. That command would not pass our SIGTERM on to it.
    watch = {"DIRS": os.getcwd(), "MODULE_NAME": "app", "DEMO_NAME": "demo", "DEMO_PATH": str(app.resolve())}
    variables = {f"GRADIO_WATCH_{name}": value for name, value in watch.items()}

    def is_served(version):
        os.utime(app)  # Gradio misses a save that comes before its first look at the file.
        return f"version {version}" in httpx.get(f"{url}config").text

    with serving([sys.executable, "-u", "app.py"], **variables) as link:
        url = app_url(link)
        assert httpx.get(f"{url}gradio_api/gpu-dash/health").text == "idle"
        tab_ids = re.findall(r"gpu_dash_\w+", httpx.get(f"{url}config").text)
        for version in (1, 2):
            app.write_text(f"VERSION = {version}{APP}")
            eventually(lambda version=version: is_served(version), timeout=60)
            answer = httpx.post(f"{url}gradio_api/run/work", json={"data": []}).json()["data"][0]

            assert answer == [version, str(Path("gpu_dash/__init__.py").resolve()), 1, 5 * version]
            assert httpx.get(f"{url}gradio_api/gpu-dash/health").text == "failing"
            # An open page finds the tab again by its id.
            assert re.findall(r"gpu_dash_\w+", httpx.get(f"{url}config").text) == tab_ids != []
