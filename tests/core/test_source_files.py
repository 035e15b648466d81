"""A statement of several lines is kept whole, in a traceback and in a profile."""

import runpy

import pytest
from support.history import call

from gpu_dash.core.source_files import statement_at
from gpu_dash.core.tracebacks import format_traceback
from gpu_dash.history.kinds import error_place
from gpu_dash.profiling.stacks import line_frame

APP = """\
import json

def parse():
    return json.loads(
        "not JSON",
        strict=False,
    )

parse()
"""


@pytest.fixture
def app(tmp_path):
    (path := tmp_path / "app.py").write_text(APP)
    return str(path)


def test_a_traceback_has_all_of_the_apps_innermost_statement_and_is_grouped_by_its_first_line(app):
    with pytest.raises(ValueError) as caught:
        runpy.run_path(app)
    caught.value.__suppress_context__ = True

    text = format_traceback(caught.value)

    statement = "".join(APP.splitlines(keepends=True)[3:7])
    assert f'  File "{app}", line 4, in parse\n{statement}  File "' in text
    assert error_place(call("a", "error", traceback=text)) == f"{app}:4 in parse"


def test_a_profile_has_the_statement_on_one_line(app):
    assert line_frame(app, 4, "parse").source == 'return json.loads( "not JSON", strict=False, )'


@pytest.mark.parametrize(
    ("source", "count"),
    [
        ("f(a)\ng()\n", 1),
        ("    a=f(),\n    b=2,\n)\n", 1),
        ('print("(")\ng()\n', 1),
        ("f(a,  # Why.\n  b)\ng()\n", 2),
        ("f(\n" + "a,\n" * 100 + ")\n", 15),
        ("", 1),
    ],
)
def test_only_an_open_bracket_continues_a_statement(tmp_path, source, count):
    (path := tmp_path / "app.py").write_text(source)

    assert len(statement_at(str(path), 1)) == count
