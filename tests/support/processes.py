import contextlib
import os
import random
import re
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil

from .waiting import eventually

ROOT = Path(__file__).parents[2]
EMULATE = [sys.executable, "-m", "gpu_dash", "emulate"]
MAINTAINERS_LINK = "as a maintainer: "
NO_TORCH = {"TESTS_HIDE_TORCH": "1"}
"""Variables for an emulated app that does not use torch. The emulator would spend seconds on importing it."""


def environment(**extra):
    folders = [ROOT, ROOT / "tests", ROOT / "tests/support/startup", os.environ.get("PYTHONPATH")]
    path = os.pathsep.join(str(folder) for folder in folders if folder)
    return os.environ | {"PYTHONPATH": path, "GRADIO_SERVER_PORT": str(free_port())} | extra


def run(command, timeout=150, **extra):
    """Output goes to a file, as a pipe would stay open for as long as any forked worker lives."""
    with open("output.log", "w+") as log:
        status = subprocess.call(command, stdout=log, stderr=log, env=environment(**extra), timeout=timeout)
        log.seek(0)
        return status, log.read()


def script(source):
    Path("script.py").write_text(textwrap.dedent(source))
    return "script.py"


def python(source, runner=(sys.executable,), **extra):
    """Run a script that must succeed, and return what it printed."""
    status, output = run([*runner, script(source)], **extra)
    assert status == 0, output
    return output


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def free_port():
    """Below the range that the kernel gives to outgoing connections, which could take it first."""
    while True:
        port = random.SystemRandom().randrange(12_000, 32_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


@contextlib.contextmanager
def serving(command, echo=True, ready=MAINTAINERS_LINK, **extra):
    """Run an app, and give the link that it prints after the pattern `ready`."""
    log = Path("app.log")
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=environment(**extra))

    def link():
        assert process.poll() is None, log.read_text()
        return re.search(rf"{ready}(.+)\n", log.read_text())

    try:
        yield eventually(link, timeout=300)[1]
    finally:
        process.terminate()
        process.wait(30)
        if echo:
            print(log.read_text())


def app_url(link):
    """Return the app's own address, from the maintainer's link."""
    return link.partition("gradio_api/")[0]
