"""Changes that stay in one process, and files that all visitors share."""

import pytest

LOST = "  # warning: lost-write"


def with_globals(in_gpu_call, in_handler="pass"):
    return f"""
        last, count, history, cache = None, 0, [], {{}}
        @spaces.GPU
        def run(text):
            global last, count
            {in_gpu_call}
        def other(text):
            global last
            {in_handler}
        gr.Interface(run), gr.Interface(other)
    """


@pytest.mark.parametrize(
    ("write", "read"),
    [
        ("last = text", "return last"),
        ("cache[text] = 1", "return len(cache)"),
        ("cache.update(a=1)", "cache['a']"),
    ],
)
def test_a_global_that_the_worker_changes_is_stale_in_a_handler(expect, write, read):
    [found] = expect(with_globals(write + LOST, read))
    assert "other still reads the old value, at app.py:10." in found.text


@pytest.mark.parametrize("write", ["count += 1", "last = text", "history.append(text)", "cache['n'] += 1"])
def test_a_value_that_the_worker_keeps_is_lost_with_it(expect, write):
    assert "lost when the worker ends" in expect(with_globals(write + LOST))[0].text


@pytest.mark.parametrize(
    "write",
    [
        "if text not in cache: cache[text] = 1",
        "if text not in history: history.append(text)",
        "if last != text: last = text",
        "count = 0; count += len(text)",
        "history.clear(); history.append(text)",
        "mine = []; mine.append(text)",
        "text.append(1)",
    ],
)
def test_a_cache_or_a_scratch_value_in_the_worker_passes(expect, write):
    expect(with_globals(write))


def test_a_global_that_a_handler_changes_is_stale_in_the_worker(expect):
    expect(with_globals("return last", "last = text  # warning: stale-global"))
    expect(with_globals("return last", "last = True  # warning: stale-global"))
    expect(with_globals("return last", "last = last or load_once(); run(text)"))


def test_a_stop_event_does_not_reach_the_worker(expect):
    expect("""
        import threading
        stop = threading.Event()
        @spaces.GPU
        def run(text):
            stop.clear()
            while not stop.is_set():
                yield text
        gr.Interface(run)
        gr.Button().click(lambda: stop.set())  # warning: stale-global
    """)


def test_a_function_that_is_decorated_for_each_request_has_a_new_worker(expect):
    expect(with_globals("pass", "last = text; spaces.GPU(lambda: last)()"))


def test_a_counter_makes_a_path_new(expect):
    expect(with_globals("pass", "path = f'{last}.png'; last = increase(last); text.save(path); return path"))


def test_a_gpu_call_at_start_cannot_set_a_global(expect):
    expect("""
        model = None
        @spaces.GPU
        def load():
            global model
            model = build()  # warning: lost-write
        load()
        gr.Interface(spaces.GPU(lambda text: model(text)))
    """)


def test_a_state_must_be_returned(expect):
    app = """
        @spaces.GPU
        def chat(text, state):
            state["turns"].append(text){}
            return {}
        box, state = gr.Textbox(), gr.State({{"turns": []}})
        box.submit(chat, [box, state], {})
    """
    assert "gr.State keeps its old value" in expect(app.format(LOST, "text", "box"))[0].text
    expect(app.format("", "text, dict(state)", "[box, state]"))


def test_an_argument_is_a_copy(expect):
    app = """
        @spaces.GPU
        def fill(results):
            results.append(1){}
        def handler(text):
            results = []
            {}
        gr.Interface(handler)
    """
    expect(app.format(LOST, "fill(results); return results"))
    expect(app.format("", "fill(results)"))
    expect(app.format("; return results", "results = fill(results); return results"))


def test_self_is_a_copy(expect):
    findings = expect("""
        class Index:
            def __init__(self):
                self.vectors, self.calls, self.name = None, 0, ""
            @zerogpu_decorator
            def build(self, text):
                self.scratch = text
                self.vectors = embed(text)  # warning: lost-write
            @zerogpu_decorator
            def search(self, text):
                self.calls += 1  # warning: lost-write
                return self.vectors, self.name
            def rename(self, name):
                self.name = name
        index = Index()
        gr.Interface(index.build), gr.Interface(index.search), gr.Interface(index.rename)
    """)
    assert "build changes self.vectors" in findings[0].text and "when the call ends" in findings[1].text


@pytest.mark.parametrize(
    ("path", "write", "is_shared"),
    [
        ("'out.png'", "image.save(path)", True),
        ("os.path.join(FOLDER, 'out.wav')", "tts.tts_to_file(image, file_path=path)", True),
        ("pathlib.Path(tempfile.gettempdir()) / 'out.txt'", "open(path, 'w').write(image)", True),
        ("f'{FOLDER}/{uuid.uuid4()}.png'", "image.save(path)", False),
        ("os.path.join(tempfile.mkdtemp(), 'out.png')", "image.save(path)", False),
        ("'log.txt'", "open(path, 'a').write(image)", False),
        ("'example.png'", "image.save('debug.png')", False),
    ],
)
def test_a_result_needs_a_path_of_its_own(expect, path, write, is_shared):
    expect(f"""
        import os, pathlib, tempfile, uuid
        FOLDER = "outputs"
        @spaces.GPU
        def run(image):
            path = {path}
            {write}{"  # warning: fixed-output-path" if is_shared else ""}
            return str(path), "done"
        gr.Interface(run)
    """)


def test_a_model_that_is_loaded_into_a_global_is_not_told_to_be_returned(expect):
    findings = expect("""
        from transformers import pipeline as load
        model = None
        @spaces.GPU
        def run(text):
            global model
            model = load("m")  # warning: lost-write # warning: weights-loaded-in-gpu-call
        def is_loaded():
            return model is not None
        with gr.Blocks() as demo:
            gr.Button().click(run, gr.Textbox())
            gr.Button().click(is_loaded, None, gr.Textbox())
        demo.launch()
    """)

    assert all("at module level" in found.cure for found in findings)
