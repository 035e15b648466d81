"""Speech to text. With `duration="auto"`, the GPU time to reserve is learned from the length of the clip."""

from gpu_dash import get_gpu_manager, stats_tab, zerogpu_decorator  # isort: split

import gradio as gr
import numpy as np
from transformers import pipeline

RATE = 16_000
MAX_SECONDS = 120

Audio = tuple[int, np.ndarray]

whisper = pipeline(
    "automatic-speech-recognition", "openai/whisper-tiny", device=get_gpu_manager().get_device_string()
)


def has_sound(audio: Audio | None) -> None:
    if audio is None or not audio[1].any():
        raise gr.Error("Record or upload some speech first.")
    rate, samples = audio
    if len(samples) > MAX_SECONDS * rate:
        raise gr.Error(f"Keep the clip under {MAX_SECONDS} seconds.")


def for_whisper(rate: int, samples: np.ndarray) -> np.ndarray:
    """Convert audio to the form that Whisper needs: mono, 16 kHz, with values between -1 and 1."""
    mono = samples.reshape(len(samples), -1).mean(axis=1)
    length = max(1, round(len(mono) * RATE / rate))
    resampled = np.fft.irfft(np.fft.rfft(mono), length)
    return (resampled / (np.abs(resampled).max() or 1)).astype(np.float32)


@zerogpu_decorator(duration="auto", time_limit=45, memory_mb=2048, check=has_sound)
def transcribe(audio: Audio) -> str:
    # Whisper needs timestamps to go past 30 seconds.
    return whisper(for_whisper(*audio), return_timestamps=True)["text"].strip()


demo = gr.Interface(transcribe, gr.Audio(label="Speech"), gr.Textbox(label="Text"), flagging_mode="never")
with demo:
    stats_tab()

if __name__ == "__main__":
    demo.queue(max_size=32).launch()
