import re
import textwrap

import pytest

from gpu_dash.cli.doctor import code
from gpu_dash.cli.doctor.code.project import Project

HEADER = "import spaces, torch, gradio as gr; from gpu_dash import zerogpu_decorator\n"


@pytest.fixture
def load(tmp_path):
    """Give a function that writes an app's files, each given as text or bytes, and parses the app."""

    def load(files, app_file="app.py"):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            data = content if isinstance(content, bytes) else textwrap.dedent(content).encode()
            (tmp_path / name).write_bytes(data)
        return Project(tmp_path, app_file)

    return load


@pytest.fixture
def expect(load):
    """Give a function that checks an app, and asserts that the findings are those that its comments name.

    A line that should get a finding ends with a comment such as `# warning: tier-lockout`. Unless the app has
    its own import of spaces or gpu_dash, the usual imports are put before it.
    """

    def expect(app, files=None):
        app = textwrap.dedent(app)
        parsed = load(
            {"app.py": app if re.search("spaces$|import.*spaces|gpu_dash", app, re.M) else HEADER + app}
            | (files or {})
        )
        findings = [*parsed.findings, *code.check(parsed)]
        assert {(found.file, found.line, found.level, found.rule) for found in findings} == {
            (module.file, number, *mark)
            for module in parsed.modules
            for number, line in enumerate(module.source.splitlines(), 1)
            for mark in re.findall(r"# (problem|warning|note): ([\w-]+)", line)
        }
        return findings

    return expect
