"""Tokens a second of the demo's chat: decorated, with the Stats tab being polled, against undecorated.

The polls come from another process, at the page's own rate. A viewer's browser is on another machine,
so none is run here.
"""

from __future__ import annotations

import collections
import inspect
import itertools
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import types

_ROUNDS = 30
_TOKENS = 48
_VIEWER = """
import json, sys, time, urllib.request
have = {}
while True:
    body = json.dumps({"have": have}).encode()
    request = urllib.request.Request(sys.argv[1], body, {"Content-Type": "application/json"})
    parts = json.load(urllib.request.urlopen(request))["parts"]
    have |= {name: part["version"] for name, part in parts.items()}
    assert "page" in have
    time.sleep(1)
"""


def main() -> None:
    import app

    messages = [{"role": "user", "content": "Tell me a long story about a lighthouse."}]
    url = app.demo.launch(prevent_thread_lock=True, quiet=True)[1]

    def rate(decorated: bool) -> float:
        viewer.send_signal(signal.SIGCONT if decorated else signal.SIGSTOP)
        context = types.SimpleNamespace(device=app.DEVICE)
        reply = app.reply(messages) if decorated else inspect.unwrap(app.reply)(messages, context)
        next(reply)  # The prompt is read.
        began = time.perf_counter()
        tokens = sum(1 for _ in itertools.islice(reply, _TOKENS))
        took_s = time.perf_counter() - began
        collections.deque(reply, maxlen=0)  # Undecorated, nothing would stop the thread that generates.
        time.sleep(1.2)  # The watchdog lingers, and must not slow the other side.
        return tokens / took_s

    viewer = subprocess.Popen([sys.executable, "-c", _VIEWER, f"{url}gradio_api/gpu-dash/actions/view"])
    pairs = []
    try:
        for _ in range(_ROUNDS + 1):
            pairs.append((rate(decorated=True), rate(decorated=False)))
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
