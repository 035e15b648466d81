"""The public surface, the cost of importing it, and the repository as a package and as a Space."""

import re
import shutil
import subprocess
import sys
import venv
import zipfile

import pytest
import yaml
from support.processes import ROOT, python

import gpu_dash


def test_the_public_names():
    assert sorted(gpu_dash.__all__) == [
        "CallCancelled",
        "CallRecord",
        "GPUContext",
        "GPUDashError",
        "GPUResourceManager",
        "MemoryLimitExceeded",
        "ResourcesUnavailable",
        "Settings",
        "SettingsError",
        "TimeLimitExceeded",
        "WorkerDied",
        "current_context",
        "get_gpu_manager",
        "routes",
        "stats_tab",
        "zerogpu_decorator",
    ]


def test_importing_loads_nothing_heavy_starts_no_thread_and_writes_no_file(tmp_path):
    python("""
        import sys, threading
        import gpu_dash
        gpu_dash.zerogpu_decorator(len)
        assert not {"torch", "gradio", "plotly", "spaces", "pynvml", "numpy"} & set(sys.modules)
        assert threading.active_count() == 1
    """)
    assert not (tmp_path / "home").exists()


def test_limits_work_with_torch_gradio_and_plotly_absent():
    python("""
        import sys
        sys.modules.update(torch=None, gradio=None, plotly=None, spaces=None, numpy=None)
        from support.work import spin
        from gpu_dash import TimeLimitExceeded, get_gpu_manager, zerogpu_decorator
        try:
            zerogpu_decorator(spin, time_limit=0.05)()
        except TimeLimitExceeded:
            pass
        assert get_gpu_manager().recent_calls()[0].outcome == "time_limit"
    """)


def test_the_repository_is_a_space():
    front = yaml.safe_load((ROOT / "README.md").read_text().split("---\n")[1])
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    requirements = {line.partition(";")[0] for line in lines if not line.startswith("#")}

    assert front["sdk"] == "gradio" and (ROOT / front["app_file"]).is_file()
    assert len(front["short_description"]) <= 60 and front["python_version"] in ("3.10", "3.12")
    assert requirements == {
        "nvidia-ml-py",
        "plotly",
        "prometheus-client",
        "psutil",
        "tomli",
        "torch",
        "transformers",
        "tzdata",
    }


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the package as it stands in the working tree."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "gpu_dash", folder / "gpu_dash")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init", "-q"], ["add", "."], ["commit", "-q", "--no-gpg-sign", "-m", "Package"]):
        subprocess.run([*git, *step], check=True)
    return folder


@pytest.fixture(scope="module")
def wheel(repository):
    subprocess.run([sys.executable, "-m", "build", "--wheel", repository], check=True)
    return next(repository.glob("dist/*.whl"))


@pytest.mark.online
def test_the_wheel_is_typed_and_forces_no_upgrade(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        metadata = archive.read(next(name for name in names if name.endswith("METADATA"))).decode()

    assert "gpu_dash/py.typed" in names
    assert re.findall(r"Requires-Dist: ((?:gradio|spaces|torch)[^;\n]*)\n", metadata) == ["gradio", "spaces"]


@pytest.mark.online
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_into_a_new_environment_and_runs_with_its_tab(request, repository, tmp_path, source):
    venv.create("env")
    programs = tmp_path / "env/bin"
    what = request.getfixturevalue("wheel") if source == "wheel" else f"git+{repository.as_uri()}"
    install = [sys.executable, "-m", "pip", "--python", programs / "python", "install", "-q", "--no-compile"]
    subprocess.run([*install, what], check=True)
    app = """
        import gpu_dash, gradio as gr, httpx
        assert "site-packages" in gpu_dash.__file__
        shout = gpu_dash.zerogpu_decorator(lambda text: text.upper(), name="shout", time_limit=5)
        with gr.Blocks() as demo:
            gpu_dash.stats_tab(public=True)
        url = demo.launch(prevent_thread_lock=True)[1]
        assert shout("hi") == "HI" and "gpu-dash/static/tab.js" in httpx.get(url + "config").text
        for name in ("tab.js", "frame.html", "styles/base.css", "charts/element.js", "plotly.min.js"):
            httpx.get(f"{url}gradio_api/gpu-dash/static/{name}").raise_for_status()
        print(httpx.post(url + "gradio_api/gpu-dash/actions/view", json={}).json()["parts"])
    """

    for runner, title in (([programs / "python"], "Local"), ([programs / "gpu-dash", "emulate"], "emulated")):
        output = python(app, runner, PYTHONPATH="")
        assert "shout" in output and title in output
