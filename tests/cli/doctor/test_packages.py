"""What `gpu-dash doctor` says of a Space's requirements and imports."""

import shutil
from importlib import metadata
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet
from support.processes import ROOT
from support.space_folder import APP, FRONT, findings, places, write_space

from gpu_dash.cli.doctor.packages import catalog, refresh, releases
from gpu_dash.cli.doctor.packages.specifiers import is_satisfiable

WHEEL = "https://h/flash_attn-2.8.3%2Bcu12torch{}cxx11abiFALSE-{}-{}.whl"


def gradio(version, python="3.10"):
    return f"sdk: gradio\nsdk_version: {version}\npython_version: '{python}'"


@pytest.mark.parametrize(
    ("lines", "rule", "message"),
    [
        ("Torch == 2.13.0  # new", "torch-version", "torch 2.8 to 2.11"),
        ("torch<2.5", "torch-version", "torch 2.8 to 2.11"),
        ("torch==2.9.0", "torch-version", "exactly 2.8.0, 2.9.1, 2.10.0 or 2.11.0"),
        ("torchvision==0.16.0", "torch-version", "torchvision 0.23 to 0.26"),
        ("torch==2.9.1+cpu", "cpu-torch", "cannot use a GPU"),
        ("--index-url https://download.pytorch.org/whl/cpu", "cpu-torch", "cannot use a GPU"),
        ("torch==2.8.0\ntorchvision==0.25.0", "torch-mismatch", "Write torchvision==0.23.0"),
        ("torchaudio==2.9.1\ntorchvision>=0.25", "torch-mismatch", "`torchaudio==2.9.1` on line 2"),
        ("torch=2.8.0", "invalid-requirement", "pip cannot read"),
        ('foo; python_version ~= "3"', "invalid-requirement", "pip cannot read"),
        ("sklearn", "invalid-requirement", "Write scikit-learn"),
        *((line, "local-requirement", "are copied") for line in ("-e .", "-e lib", "-r base.txt")),
        *((line, "local-requirement", "are copied") for line in ("a @ file:///x", "wheels/a.whl")),
        ("gradio>=7", "gradio-conflict", "the one that sdk_version names"),
        ("gradio[mcp]==5.49.1", "gradio-conflict", "the one that sdk_version names"),
        ("pydantic==2.10.6", "gradio-conflict", "needs pydantic<=2.12.5,>=2.11.10, for its MCP server"),
        ("huggingface_hub==0.25.2", "gradio-conflict", "Gradio 6.34.0 needs huggingface-hub<3.0,>=1.16.0"),
        ("transformers==4.57.1", "gradio-conflict", "transformers 4.57.1 needs huggingface-hub<1.0"),
        ("transformers<5", "gradio-conflict", "transformers 4.57.6 needs huggingface-hub<1.0"),
        ("uvicorn==0.30.0", "gradio-conflict", "needs uvicorn>=0.31.1"),
        ("scipy<1.12\nSciPy>=1.12", "pin-conflict", "line 2 has `scipy<1.12`"),
        ("scipy>2,<1", "pin-conflict", "no version can match"),
        ("tokenizers==0.15.0\ntransformers>=5", "pin-conflict", "line 2 has `tokenizers==0.15.0`"),
        (WHEEL.format(2.8, "cp312-cp312", "linux_x86_64"), "wrong-wheel", "the Space has Python 3.10"),
        (WHEEL.format(2.8, "cp310-cp310", "win_amd64"), "wrong-wheel", "a wheel for win_amd64"),
    ],
)
def test_a_line_that_fails_the_build_is_a_problem(lines, rule, message):
    (found,) = findings(requirements=f"numpy\n{lines}\n")
    assert (found.level, found.rule, found.line) == ("problem", rule, 2 + lines.count("\n"))
    assert found.file == "requirements.txt" and message in f"{found.text} {found.cure}"


@pytest.mark.parametrize(
    ("front", "lines", "rule"),
    [
        (FRONT, "spaces==0.30.0", "platform-pin"),
        (FRONT, "torchaudio\ntorch==2.8.0", "torch-mismatch"),
        (FRONT, WHEEL.format(2.4, "cp310-cp310", "linux_x86_64"), "wrong-wheel"),
        (gradio("99.0.0"), "huggingface_hub==0.25.2", "gradio-conflict"),
    ],
)
def test_a_line_that_may_fail_is_a_warning(front, lines, rule):
    assert places(front=front, requirements=lines) == [("warning", rule, "requirements.txt", 1)]


def test_conflicts_go_by_the_chosen_gradio():
    old = "huggingface_hub==0.25.2\npydantic==2.10.6\ntransformers==4.44.0\n"
    assert places(front=gradio("4.44.1"), requirements=old) == []
    assert [found.rule for found in findings(front="sdk: gradio", requirements=f"{old}gradio<5")] == [
        "platform-pin"
    ]
    assert [
        found.line for found in findings(front=gradio("4.44.1"), requirements="pillow>=11\nwebsockets==15")
    ] == [1, 2]


@pytest.mark.parametrize(("python", "line"), [("3.12", 1), ("3.10", 2)])
def test_markers_go_by_the_spaces_python(python, line):
    lines = """torch==2.1.0; python_version >= "3.12"
torch==2.2.0; python_full_version == "3.10.13"
torch==2.3.0; python_version == "3.11" or sys_platform == "darwin"
https://h/a-1-cp311-cp311-win_amd64.whl ; os_name == "nt" """
    assert [found.line for found in findings(front=gradio("6.34.0", python), requirements=lines)] == [line]


def test_the_demo_and_sound_pins_pass():
    for name in ("README.md", "app.py", "requirements.txt"):
        shutil.copy(ROOT / name, ".")
    (missing,) = (found for found in findings() if found.level == "problem")
    assert "requirements.txt does not install it" in missing.text
    Path("gpu_dash").mkdir()
    with open("requirements.txt", "a") as file:
        file.write("torch==2.9.1+cu128\ntorch==2.9.*\ntorch>=2\nspaces>=0.4\ngit+https://h/o/r\n")
        file.write("torch>=2.8 -f https://h/links.html\n")
        file.write("torch==2.2.2; sys_platform == 'darwin'\n-e git+https://h/o/r#egg=r\n")
        file.write(
            "a @ https://h/a.whl\ntorchvision\ntorchaudio==2.9.1\n--extra-index-url https://h/whl/cu128\n"
        )
        file.write("scipy==1.15.0 \\\n  --hash=sha256:aa \\\n  --hash=sha256:bb\n  # via x\nscipy~=1.14\n")
        file.write(WHEEL.format("2.10", "cp39-abi3", "manylinux_2_28_x86_64"))
    assert [found for found in findings() if found.file != "app.py" or found.level == "problem"] == []


@pytest.mark.parametrize(
    ("specifier", "expected"),
    [
        *(
            (text, True)
            for text in (">1,<2", ">1.2,<1.2.1", ">=1.2,!=1.2.*", "<0.1", "==2.8.0+cu128,==2.8", "===x")
        ),
        *((text, False) for text in (">=2,<2", "==1.2,==1.3", "~=1.4,>=2", "==1.2.*,<1.2", "==1,!=1.0")),
    ],
)
def test_specifiers_conflict_only_if_no_version_could_match(specifier, expected):
    assert is_satisfiable(SpecifierSet(specifier)) == expected


@pytest.mark.parametrize(
    ("module", "requirements", "level", "cure"),
    [
        ("transformers", "torch", "problem", "Add transformers"),
        ("cv2", "diffusers", "problem", "Add opencv-python-headless"),
        ("torchvision.io", "", "problem", "Add torchvision"),
        ("matplotlib", "", "problem", "Add matplotlib"),
        ("tomllib", "", "problem", "python_version"),
        ("gpu_dash", "git+https://HOST/OWNER/REPOSITORY", "problem", "Replace HOST/OWNER"),
        ("gpu_dash", "git+https://h/huggingface/diffusers.git@main", "problem", "git URL"),
        ("unheard_of", "transformers", "warning", "the package that provides it"),
        ("scipy", "unheard-of", "note", "Add scipy"),
    ],
)
def test_an_import_that_nothing_installs_is_reported_as_surely_as_it_is_known(
    module, requirements, level, cure
):
    (found,) = findings(app=f"{APP}import {module}\nimport {module}\n", requirements=requirements)
    assert (found.level, found.rule, found.file, found.line) == (level, "missing-requirement", "app.py", 6)
    assert cure in found.cure


@pytest.mark.parametrize(
    ("code", "requirements"),
    [
        ("import os, audioop, PIL, yaml, numpy, torch, requests, datasets, huggingface_hub", ""),
        ("import cv2, sklearn, Foo_Bar", "opencv-python\nscikit_learn\nfoo.bar"),
        ("import safetensors, transformers, scipy", "peft\nlibrosa"),
        ("import diffusers, gpu_dash", "git+https://h/o/diffusers.git@a/b\ngit+https://h/me/fork"),
        ("import unheard_of", "some-other-name"),
        ("try:\n    import xformers\nexcept ImportError:\n    pass", ""),
        ("import os\nos.system('pip install timm')\nimport timm", ""),
        ("import sys\nsys.path.append(download())\nimport unheard_of", ""),
    ],
)
def test_an_import_that_something_may_install_passes(code, requirements):
    assert places(app=APP + code, requirements=requirements) == []


@pytest.mark.parametrize(
    "line",
    [
        "git+https://h/me/gpu_dash.git@v1",
        "git+https://h/me/any-name",
        "git+https://user:${TOKEN}@h/spaces/me/any-name.git@release/1#subdirectory=src",
        "-e git+ssh://git@h/me/decorator.git#egg=gpu_dash",
        "gpu-dash @ git+https://h/me/decorator",
        "gpu_dash@git+https://h/me/any-name",
        "https://h/files/gpu_dash-1.0-py3-none-any.whl?download=true",
        "https://h/me/any-name/archive/main.zip",
    ],
)
def test_gpu_dash_may_be_installed_from_a_repository_of_any_name_or_from_a_wheel(line):
    assert places(app=f"{APP}import gpu_dash", requirements=line) == []


def test_an_app_that_installs_something_else_itself_gets_only_a_note():
    (found,) = findings(app=f"{APP}import os\nos.system('pip install flash-attn')\nimport einops, timm")
    assert found.level == "note" and "timm" in found.cure and "a command in app.py" in found.text


def test_an_import_in_a_function_is_a_warning_unless_it_is_guarded():
    (found,) = findings(app=f"{APP}def edit():\n    import cv2\n    if wanted:\n        import timm\n")
    assert (found.level, found.line) == ("warning", 7) and "fails when it is called" in found.text


def test_a_copy_of_gpu_dash_needs_its_dependencies():
    Path("gpu_dash").mkdir()
    (found,) = findings(app=f"{APP}import gpu_dash", requirements="plotly")
    assert found.level == "warning" and "needs nvidia-ml-py, prometheus-client." in found.text


def test_an_old_gradio_and_pre_requirements_install_packages_too():
    write_space(front=gradio("4.44.1"), app=f"{APP}import matplotlib, einops")
    Path("pre-requirements.txt").write_text("einops\n")
    assert places() == []


def test_the_catalog_knows_each_package_that_it_says_is_installed():
    assert [name for name in catalog.with_dependencies(catalog._INSTALLS) if not catalog.is_known(name)] == []


def test_the_table_of_releases_agrees_with_the_installed_gradio_if_it_knows_it():
    version = metadata.version("gradio")
    known = releases.requirements("gradio", version) if version in releases.versions("gradio") else []
    assert set(known) <= set(metadata.requires("gradio"))


def test_a_refresh_asks_only_for_new_releases_and_keeps_the_old_ones(monkeypatch):
    monkeypatch.setattr(refresh, "_ask_pip", lambda *_: {"versions": ["99.0", "1.0"]})
    monkeypatch.setattr(refresh, "_fetch_requirements", lambda package, version: [f"new=={version}"])
    before, after = releases._table()["mcp"], refresh._describe("mcp")

    assert after["versions"] == before["versions"] + " 99.0"
    assert after["requires"] == before["requires"] | {"new==99.0": "99.0-99.0"}
