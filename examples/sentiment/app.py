"""A classifier with a decorated method. Empty input is rejected before it uses any quota."""

from gpu_dash import get_gpu_manager, stats_tab, zerogpu_decorator  # isort: split

import gradio as gr
from transformers import pipeline


class Classifier:
    def __init__(self, model: str) -> None:
        self.pipe = pipeline("text-classification", model, device=get_gpu_manager().get_device_string())

    # A check is given the same arguments as the method, `self` included.
    def has_text(self, text: str | None) -> None:
        if not text or text.isspace():
            raise gr.Error("Write a sentence first.")

    @zerogpu_decorator(time_limit=10, memory_mb=512, check=has_text)
    def classify(self, text: str) -> dict[str, float]:
        return {each["label"]: each["score"] for each in self.pipe(text, top_k=None, truncation=True)}


classifier = Classifier("distilbert/distilbert-base-uncased-finetuned-sst-2-english")

with gr.Blocks() as demo:
    with gr.Tab("Sentiment"):
        text = gr.Textbox(label="Text", submit_btn="Submit")
        text.submit(classifier.classify, text, gr.Label(label="Sentiment"))
    stats_tab()

if __name__ == "__main__":
    demo.queue(max_size=32).launch()
