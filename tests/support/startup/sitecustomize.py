"""Makes Python start faster. Each Python that a test starts runs this file, and so does conftest.py."""

import os
import sys
from importlib.machinery import PathFinder


class GradioWithoutTypeStubs:
    """Gradio rewrites its own `.pyi` files at every import, which takes half of the import's time."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "gradio.component_meta" or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        load = spec.loader.exec_module

        def exec_module(module):
            load(module)
            module.create_or_modify_pyi = lambda *_, **__: None

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, GradioWithoutTypeStubs)

if os.environ.get("TESTS_HIDE_TORCH"):
    sys.modules["torch"] = None
