"""Tokens a second of the demo's chat: decorated, with the Stats tab being polled, against undecorated.

The polls come from another process, at the page's own rate. A viewer's browser is on another machine,
so none is run here.
"""

from __future__ import annotations

import inspect
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import types
from collections.abc import Callable, Iterator

_ROUNDS = 15
_VIEWER = """
import json, sys, time, urllib.request
have = None
while True:
    body = json.dumps({"data": [{"have": have}]}).encode()
    request = urllib.request.Request(sys.argv[1], body, {"Content-Type": "application/json"})
    (answer,) = json.load(urllib.request.urlopen(request))["data"]
    assert answer["panels"]
    have = answer.get("version", have)
    time.sleep(1)
"""


def main() -> None:
    import app

    messages = [{"role": "user", "content": "Tell me a long story about a lighthouse."}]
    context = types.SimpleNamespace(device=app.DEVICE, cancelled=False)
    url = app.demo.launch(prevent_thread_lock=True, quiet=True)[1]

    def rate(reply: Callable[[], Iterator[str]]) -> float:
        began = time.perf_counter()
        return (sum(1 for _ in reply()) - 1) / (time.perf_counter() - began)  # One more ends the stream.

    viewer = subprocess.Popen([sys.executable, "-c", _VIEWER, f"{url}gradio_api/run/gpu_dash_1"])
    pairs = []
    try:
        for _ in range(_ROUNDS + 1):
            viewer.send_signal(signal.SIGCONT)
            ours = rate(lambda: app.reply(messages))
            viewer.send_signal(signal.SIGSTOP)
            pairs.append((ours, rate(lambda: inspect.unwrap(app.reply)(messages, context))))
        assert viewer.poll() is None, "the viewer failed"
    finally:
        viewer.kill()
    ratios = sorted(ours / bare for ours, bare in pairs[1:])
    ours, bare = (statistics.median(side) for side in zip(*pairs[1:], strict=True))
    print(
        f"Tokens a second, Stats open: {statistics.median(ratios):.3f} x undecorated "
        f"({ours:.1f} against {bare:.1f}; rounds ranged from {ratios[0]:.2f} to {ratios[-1]:.2f})"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ["GPU_DASH_HOME"] = home
        main()
