"""Runs the code of docs/recipes.md, as the page has it."""

import re
from types import SimpleNamespace

from .processes import ROOT

PAGE = ROOT / "docs/recipes.md"
_PREFACE, *_SECTIONS = PAGE.read_text().split("\n## ")


def _code_in(text):
    (code,) = re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return code


RECIPES = {section.partition("\n")[0]: _code_in(_PREFACE) + _code_in(section) for section in _SECTIONS}
"""The code of each recipe, with the imports that all share, by its heading."""


def run_recipe(heading, edits=(), **names):
    """Run a recipe with `names` as its globals, and return them. `edits` maps its text to replacements."""
    code = RECIPES[heading]
    for old, new in dict(edits).items():
        assert old in code, old
        code = code.replace(old, new)
    app = SimpleNamespace(__name__="recipe", **names)
    exec(code, vars(app))
    return app
