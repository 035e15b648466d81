"""The Spaces in examples/, on their real models. Text to image has test_text_to_image.py."""

import contextlib
import json
import subprocess
import sys
import time
import wave

import numpy as np
import psutil
import pytest
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError
from support.processes import EMULATE, ROOT, app_url, environment, serving
from support.waiting import eventually

pytestmark = pytest.mark.timeout(600)

EXAMPLES = ROOT / "examples"
# Synthetic: flite -voice slt -t "The weather is very nice today." -o speech.wav
SPEECH = EXAMPLES / "transcribe" / "speech.wav"
EMULATED = [*EMULATE, "--cold-start=0.1"]


@contextlib.contextmanager
def example(name, runner):
    """Give a client of the app, and the runner's process."""
    app = str(EXAMPLES / name / "app.py")
    with serving([*runner, app], CUDA_VISIBLE_DEVICES="") as link:
        running = (child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE)
        (process,) = (child for child in running if app in child.cmdline())
        with contextlib.closing(Client(app_url(link), verbose=False)) as client:
            yield client, process


def recorded(count, *options):
    """The stored calls, once there are that many."""
    command = [sys.executable, "-m", "gpu_dash", "export", "--format=jsonl", *options]

    def calls():
        lines = subprocess.run(command, capture_output=True, env=environment()).stdout.splitlines()
        return len(lines) >= count and [json.loads(line) for line in lines]

    return eventually(calls, timeout=60)


def as_stereo_at_48_khz(path):
    with wave.open(str(path)) as source:
        assert (source.getframerate(), source.getnchannels(), source.getsampwidth()) == (16_000, 1, 2)
        samples = np.frombuffer(source.readframes(source.getnframes()), "<i2")
    with wave.open("stereo.wav", "wb") as copy:
        copy.setparams((2, 2, 48_000, 0, "NONE", ""))
        copy.writeframes(samples.repeat(3 * 2).tobytes())
    return "stereo.wav"


def cores_in_use(process):
    before = sum(process.cpu_times()[:2])
    time.sleep(1)
    return sum(process.cpu_times()[:2]) - before


@pytest.mark.online
@pytest.mark.torch
def test_transcribe_hears_speech_at_any_rate_and_rejects_a_missing_clip():
    with example("transcribe", EMULATED) as (client, _):
        for clip in (SPEECH, as_stereo_at_48_khz(SPEECH)):
            heard = client.predict(handle_file(clip), api_name="/transcribe")
            assert "the weather is very nice today" in heard.lower()
        with pytest.raises(AppError, match="some speech first"):
            client.predict(None, api_name="/transcribe")

        calls = recorded(3, "--emulated")

    assert [call["outcome"] for call in calls] == ["ok", "ok", "rejected"]
    assert [(call["device"], call["cold"]) for call in calls[:2]] == [("cuda:0", True), ("cuda:0", False)]


@pytest.mark.online
@pytest.mark.torch
def test_sentiment_classifies_and_a_rejection_costs_neither_quota_nor_the_warm_worker():
    with example("sentiment", EMULATED) as (client, _):
        praise = client.predict("I loved every minute of it.", api_name="/classify")
        with pytest.raises(AppError, match="Write a sentence first"):
            client.predict("  ", api_name="/classify")
        longer_than_the_model_takes = client.predict("A dull, awful film. " * 150, api_name="/classify")

        first, rejected, last = recorded(3, "--emulated")

    assert praise["label"] == "POSITIVE" and praise["confidences"][0]["confidence"] > 0.99
    assert longer_than_the_model_takes["label"] == "NEGATIVE"
    assert (first["function"], first["outcome"], first["cold"]) == ("Classifier.classify", "ok", True)
    assert (rejected["outcome"], rejected["requested_s"]) == ("rejected", None)
    assert (last["outcome"], last["cold"]) == ("ok", False)


@pytest.mark.online
@pytest.mark.torch
def test_chat_answers_and_stop_ends_its_generation():
    """On the CPU, where the thread has to be interrupted. A worker could just be killed."""
    with example("chat", [sys.executable]) as (client, process):
        assert "Paris" in client.predict("What is the capital of France?", api_name="/chat")

        story = client.submit("Now write a very long story about a dragon.", api_name="/chat")
        eventually(lambda: len(story.outputs()) >= 3, timeout=60)
        story.cancel()

        assert [call["outcome"] for call in recorded(2)] == ["ok", "cancelled"]
        # Left alone, the thread would compute hundreds more tokens.
        eventually(lambda: cores_in_use(process) < 0.15, timeout=4)


@pytest.mark.parametrize("name", sorted(app.parent.name for app in EXAMPLES.glob("*/app.py")))
def test_doctor_finds_nothing_in_an_example(name):
    command = [sys.executable, "-m", "gpu_dash", "doctor", "--no-machine", "--json"]
    done = subprocess.run(command, capture_output=True, cwd=EXAMPLES / name, env=environment())

    report = json.loads(done.stdout)
    assert (report["space_checked"], report["findings"]) == (True, [])
