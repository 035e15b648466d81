"""What keeps a Space from starting."""

import pytest

from gpu_dash.cli.doctor import code

END = "\nimport gradio as gr\ngr.Interface(spaces.GPU(lambda text: text)).launch()"


@pytest.mark.parametrize(
    "line",
    [
        "table = torch.ones(2).to('cuda')  # problem: cuda-before-import",
        "table = torch.ones(2, device=torch.device('cuda', 0))  # problem: cuda-before-import",
        "torch.cuda.set_device(0)  # problem: cuda-before-import",
        "device = 'cuda' if torch.cuda.is_available() else 'cpu'  # warning: cuda-before-import",
        "device = torch.device('cuda')",
        "table = torch.ones(2).to('cpu')",
        "def later(): return torch.ones(2).cuda()",
    ],
)
def test_cuda_must_not_be_touched_before_the_import(expect, line):
    expect(f"import torch\n{line}\nimport spaces" + END)


def test_the_order_of_the_apps_own_imports_counts(expect):
    model = "import torch\nmodel = torch.nn.Linear(2, 2).cuda()"
    [found] = expect(
        "import model\nimport spaces" + END, {"model.py": model + "  # problem: cuda-before-import"}
    )
    assert "before app.py imports spaces or gpu_dash on line 2" in found.text
    expect("import gpu_dash\nimport model\nimport spaces" + END, {"model.py": model})


def test_an_app_for_zerogpu_needs_a_gpu_function(expect):
    expect("""
        import spaces, gradio as gr
        # @spaces.GPU
        def run(text):
            "This once had @spaces.GPU."
        if __name__ == "__main__":
            gr.Interface(run).queue().launch()  # problem: no-gpu-function
    """)


def test_an_app_that_does_not_import_spaces_gets_a_note_only_if_it_uses_cuda(load):
    app = "import gradio, torch\nmodel = torch.nn.Linear(2, 2).to({!r})\n"
    app += "gradio.Interface(lambda x: model(x)).launch()"
    assert list(code.check(load({"app.py": app.format("cpu")}))) == []
    [found] = code.check(load({"app.py": app.format("cuda")}))
    assert (found.level, found.rule, found.line) == ("note", "no-gpu-function", 3)


def test_a_function_that_is_decorated_only_for_a_request_is_too_late(expect):
    expect("""
        def run(text):
            return spaces.GPU(lambda: text)()  # problem: no-gpu-function
        gr.Interface(run).launch()
    """)


def test_a_decorator_that_the_trace_does_not_reach_gets_the_benefit_of_the_doubt(expect):
    expect("""
        import os
        def run(text): ...
        if os.getenv("USE_ZERO", "0") == "1":
            run = spaces.GPU(run)
        gr.Interface(run).launch()
    """)


MOUNTED = """
    import fastapi, uvicorn
    demo = gr.Interface(zerogpu_decorator(lambda text: text))
    app = gr.mount_gradio_app(fastapi.FastAPI(), demo, "/"){}
"""


def test_a_mounted_app_never_reports_its_gpu_functions(expect):
    expect(MOUNTED.format("  # problem: never-launched\n    uvicorn.run(app)"))
    expect(MOUNTED.format("  # problem: never-launched\n    # demo.launch()"))
    expect(MOUNTED.format("\n    demo.launch()"))
    expect(MOUNTED.format("\n    spaces.zero.client.startup_report()\n    uvicorn.run(app)"))


def test_each_decorator_has_something_that_it_refuses(expect):
    findings = expect("""
        @spaces.GPU  # problem: async-gpu-function
        async def theirs(text): ...
        @zerogpu_decorator
        async def ours(text): ...
        @zerogpu_decorator(45)  # problem: positional-option
        def swapped(text): ...
    """)
    assert findings[1].cure == "Write duration=45."


@pytest.mark.parametrize(
    ("app_file", "file", "is_found"),
    [
        ("app.py", "spaces.py", True),
        ("app.py", "spaces/__init__.py", True),
        ("demo/app.py", "demo/spaces.py", True),
        ("demo/app.py", "spaces.py", False),
        ("app.py", "spaces/notes.py", False),
    ],
)
def test_a_module_named_spaces_beside_the_app_hides_the_client(load, app_file, file, is_found):
    project = load({app_file: "import spaces", file: ""}, app_file)

    found = [each.file for each in code.check(project) if each.rule == "shadowed-spaces"]

    assert found == [file] * is_found
