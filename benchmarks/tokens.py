"""Tokens a second of the demo's chat: decorated, with the Stats tab being polled, against undecorated.

The polls come from another process, at the page's own rate. A viewer's browser is on another machine,
so none is run here.

The wall clock cannot show a difference of 2 %. So this also gives the CPU time of every thread that the
decorator and the tab keep busy. Even if the model stood still for all of it, it would lose only that share.
"""

from __future__ import annotations

import collections
import contextlib
import inspect
import itertools
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import types
from pathlib import Path

_ROUNDS = 15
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


def background_cpu_s() -> dict[int, float]:
    """Return the CPU time of each of our threads and the web server's, but not of those that run a call."""
    found = {}
    for thread in threading.enumerate():
        if thread is not threading.main_thread() and not re.search("gpu-dash-call|generate", thread.name):
            with contextlib.suppress(OSError):  # It has just ended.
                found[thread.native_id] = (
                    int(Path(f"/proc/self/task/{thread.native_id}/schedstat").read_text().split()[0]) / 1e9
                )
    return found


def main() -> None:
    import app

    messages = [{"role": "user", "content": "Tell me a long story about a lighthouse."}]
    url = app.demo.launch(prevent_thread_lock=True, quiet=True)[1]

    shares: dict[bool, list[float]] = {True: [], False: []}

    def rate(decorated: bool) -> float:
        viewer.send_signal(signal.SIGCONT if decorated else signal.SIGSTOP)
        context = types.SimpleNamespace(device=app.DEVICE)
        reply = app.reply(messages) if decorated else inspect.unwrap(app.reply)(messages, context)
        next(reply)  # The prompt is read.
        before, began = background_cpu_s(), time.perf_counter()
        tokens = sum(1 for _ in itertools.islice(reply, _TOKENS))
        took_s = time.perf_counter() - began
        cpu_s = sum(seconds - before.get(thread, 0) for thread, seconds in background_cpu_s().items())
        shares[decorated].append(cpu_s / took_s)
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
    added = sorted(ours - bare for ours, bare in zip(shares[True][1:], shares[False][1:], strict=True))
    print(
        f"Added in the background: {statistics.median(added):.1%} of a core "
        f"({added[0]:.1%} to {added[-1]:.1%})"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ["GPU_DASH_HOME"] = home
        main()
