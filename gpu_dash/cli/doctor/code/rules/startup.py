"""Finds what keeps a Space from starting."""

from __future__ import annotations

import ast
import posixpath
import re
from collections.abc import Iterator

from ... import Finding
from ..project import Project
from ..tracing.records import Call, Reach, Trace
from ..tracing.tensors import starts_cuda
from ..tracing.values import Constant, Function, constant, unwrap
from .wording import failure, finding

_NOT_DETECTED = 'ZeroGPU stops the Space with "No @spaces.GPU function detected during startup"'
_SERVERS = ("uvicorn.run", "uvicorn.Server", "gradio.mount_gradio_app")
_DECORATOR = re.compile(r"GPU|zerogpu_decorator|(enable_)?gradio_auto_wrap")
_REPORTS = re.compile(r"^[^#\n]*(\.launch\(|startup_report|spaces\.zero\b)", re.MULTILINE)
"""Matches a line that may report the GPU functions, whether or not the trace reached it."""


def check(trace: Trace, project: Project) -> Iterator[Finding]:
    yield from _shadowed_client(project)
    yield from _cuda_before_import(trace)
    yield from _refused_decorators(trace)
    if not trace.stopped_at and not project.findings:  # Otherwise the missing part may be in unread code.
        yield from _no_gpu_function(trace, project)
        yield from _never_launched(trace, project)


def _shadowed_client(project: Project) -> Iterator[Finding]:
    if file := project.file_of(posixpath.join(posixpath.dirname(project.app_file), "spaces")):
        text = f"Python imports {file} in place of ZeroGPU's `spaces` package, so calls may get no GPU."
        cure = "Delete or rename it. The real package also works without ZeroGPU."
        yield Finding("warning", text, cure, "shadowed-spaces", file, 1)


def _cuda_before_import(trace: Trace) -> Iterator[Finding]:
    if trace.spaces_import is None:
        return
    imported, count = trace.spaces_import
    earlier = [call for call in trace.calls[:count] if call.place.reach < Reach.DOUBTFUL]
    uses = [call for call in earlier if call.moves_to_cuda or starts_cuda(call)]
    for call in (uses or [call for call in earlier if call.name == "torch.cuda.is_available"])[:1]:
        text = (
            f"This line touches CUDA before {imported.file} imports spaces or gpu_dash on line "
            f'{imported.line}. That import then fails with "CUDA has been initialized before importing".'
        )
        cure = "Make gpu_dash, or spaces, the first import of the app's file."
        place = call.place if uses else call.place._replace(reach=Reach.SOMETIMES)
        yield failure("cuda-before-import", place, text, cure)


def _refused_decorators(trace: Trace) -> Iterator[Finding]:
    for function, place in trace.gpu_functions:
        target, first = unwrap(function)[0], function.options.get(0)
        is_async = isinstance(target, Function) and isinstance(target.node, ast.AsyncFunctionDef)
        if function.is_ours and isinstance(first, Constant):
            option = "size" if isinstance(first.value, str) else "duration"
            text = "zerogpu_decorator takes its options by keyword, so this line raises a TypeError."
            yield failure("positional-option", place, text, f"Write {option}={constant(first)!r}.")
        elif is_async and not function.is_ours:
            text = f"{function.name} is async, which spaces.GPU does not support, so it can never run."
            yield failure("async-gpu-function", place, text, "Use zerogpu_decorator, or a plain def.")


def _no_gpu_function(trace: Trace, project: Project) -> Iterator[Finding]:
    launch = next(filter(_is_launch, trace.calls), None)
    if launch is None or any(place.handler is None for _, place in trace.gpu_functions):
        return
    if trace.gpu_functions:
        function, place = trace.gpu_functions[0]
        text = f"{function.name} is decorated only when a visitor calls, and no function is before launch(). "
        cure = "Decorate a function at module level."
        yield finding("problem", "no-gpu-function", place, f"{text}{_NOT_DETECTED}.", cure)
    elif not (project.has_unknown_paths or _mentions_decorator(project)):
        text = f"No function has a GPU decorator, so {_NOT_DETECTED}."
        cure = "Put @zerogpu_decorator on the function that runs the model. On other hardware, ignore this."
        if trace.spaces_import:
            yield finding("problem", "no-gpu-function", launch.place, text, cure)
        elif any(call.moves_to_cuda for call in trace.calls):
            yield finding("note", "no-gpu-function", launch.place, text, cure)


def _mentions_decorator(project: Project) -> bool:
    """Return whether a decorator is named anywhere, even in code that the trace did not reach."""
    suspects = (module.tree for module in project.modules if _DECORATOR.search(module.source))
    nodes = (node for tree in suspects for node in ast.walk(tree))
    return any(_DECORATOR.fullmatch(_name_in(node)) for node in nodes)


def _name_in(node: ast.AST) -> str:
    match node:
        case ast.Name(name) | ast.Attribute(_, name) | ast.alias(name, str()):
            return name
        case ast.Call(ast.Name("getattr"), [_, ast.Constant(str(name)), *_]):
            return name
    return ""


def _never_launched(trace: Trace, project: Project) -> Iterator[Finding]:
    servers = [call for call in trace.calls if call.name in _SERVERS and call.place.reach < Reach.DOUBTFUL]
    if servers and trace.gpu_functions and not any(_REPORTS.search(each.source) for each in project.modules):
        text = f"The app never calls launch(), which is what reports its GPU functions, so {_NOT_DETECTED}."
        cure = "Start the app with demo.launch(). Add your routes with its app_kwargs, or use gr.Server."
        yield finding("problem", "never-launched", servers[0].place, text, cure)


def _is_launch(call: Call) -> bool:
    return call.name.startswith("gradio.") and call.method == "launch" and call.place.handler is None
