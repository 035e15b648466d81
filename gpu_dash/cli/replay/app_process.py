"""The process of a replay: it imports the app without serving it, and makes the stored call."""

from __future__ import annotations

import ast
import asyncio
import collections
import contextlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from ...compat import gradio_server
from ...core import environment
from ...core.signature import Args, Kwargs
from ...decorator import make_wrapper
from ...errors import GPUDashError
from ...history.details import arguments
from ...history.details.input_files import InputFile
from ...insights.explain.call import explain
from ...runtime import shutdown
from ...runtime.decorated_function import DecoratedFunction
from ...runtime.engine import Engine
from .. import common, show

_FILLED_IN_BY_GRADIO = ("Request", "OAuthToken", "OAuthProfile", "Progress")
_CANNOT_REPLAY = 2


class _NotDefined(GPUDashError):
    """The imported app lacks the call's function, or a global that was one of its arguments."""


def replay(stored: InputFile, app_file: Path) -> int:
    """Make the call, and print its explanation. Return 0 if it succeeds this time, and 1 if it fails."""
    app = _import_until_launch(app_file)
    try:
        engine, function, args, kwargs = _prepare(stored, app, app_file)
    except _NotDefined:
        _run_main_block(app, app_file)
        engine, function, args, kwargs = _prepare(stored, app, app_file)
    earlier = {record.id for record in engine.history.recent(sys.maxsize)}
    try:
        _run_to_end(function, args, kwargs)
    except Exception:
        if engine.settings.disable:
            raise
    if not (ids := [record.id for record in engine.history.recent(sys.maxsize) if record.id not in earlier]):
        common.say("The call succeeded. It has no record, as the setting disable is on.")
        return 0
    store = engine.history.store()
    call = engine.history.messages.restore(store.calls_by_id(ids[:1])[0])
    common.print_text(f"\n{show.as_text(explain(store, call, ()))}")
    outcome, error_type = stored.listing.get("outcome"), stored.listing.get("error_type")
    if outcome and call.outcome != "ok" and (call.outcome, call.error_type) != (outcome, error_type):
        common.say(f"This is a different failure. The stored call's was {outcome} ({error_type}).")
    return int(call.outcome != "ok")


def _prepare(
    stored: InputFile, app: ModuleType, app_file: Path
) -> tuple[Engine, Callable[..., Any], Args, Kwargs]:
    with stored.reading():
        name = str(stored.listing["function"])
    engine, decorated = _find_function(name, app_file)
    function = make_wrapper(decorated)
    return engine, function, *_rebuild_arguments(stored, function, app)


def _import_until_launch(path: Path) -> ModuleType:
    sys.argv = [str(path)]
    sys.path.insert(0, str(path.parent))
    # gpu_dash.toml is looked for beside the main script.
    vars(sys.modules["__main__"])["__file__"] = str(path)
    if (spec := importlib.util.spec_from_file_location(path.stem, path)) is None or spec.loader is None:
        raise GPUDashError(f"{path} is not a Python file.")
    app = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    with _until_launch(path):
        spec.loader.exec_module(app)
    return app


def _run_main_block(app: ModuleType, path: Path) -> None:
    """Run the app's `if __name__ == "__main__":` block, if it calls `launch`. Any other might never end."""
    for node in ast.parse(path.read_bytes()).body:
        if (
            isinstance(node, ast.If)
            and "__main__" in ast.unparse(node.test)
            and ".launch(" in ast.unparse(node)
        ):
            with _until_launch(path):
                exec(compile(ast.Module(node.body, []), path, "exec", dont_inherit=True), vars(app))


@contextlib.contextmanager
def _until_launch(path: Path) -> Iterator[None]:
    try:
        with gradio_server.stopping_at_launch():
            yield
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        raise GPUDashError(f"{path} could not be imported: {type(error).__name__}.") from None


def _find_function(name: str, app_file: Path) -> tuple[Engine, DecoratedFunction]:
    engines = [engine for engine in shutdown.engines() if isinstance(engine, Engine)]
    for engine in engines:
        if isinstance(found := engine.registry.function_named(name), DecoratedFunction):
            return engine, found
    names = ", ".join(sorted(name for engine in engines for name in engine.registry.specs)) or "none"
    raise _NotDefined(
        f"Importing {app_file} leaves no decorated function named {name}. It has: {names}. A function that "
        "is decorated only while the app runs cannot be replayed. --app chooses another file."
    )


def _rebuild_arguments(
    stored: InputFile, function: Callable[..., Any], app: ModuleType
) -> tuple[Args, Kwargs]:
    parameters, args, kwargs = inspect.signature(function).parameters, [], {}
    notes: list[str] = []
    folder = Path(os.environ[environment.REPLAY_VARIABLE], "files")
    with stored.reading():
        for each in stored.listing["arguments"]:
            name, is_whole = each["name"], isinstance(each["value"], dict) and "items" not in each["value"]
            default = parameters[name].default if is_whole and name in parameters else inspect.Parameter.empty
            stand_in = _StandIn(app, name, default, notes)
            value = arguments.decode(each["value"], stored.attachment, folder, stand_in)
            if each["is_keyword"]:
                kwargs[name] = value
            else:
                args.append(value)
    for note in notes:
        common.say(note)
    return tuple(args), kwargs


class _StandIn:
    """Chooses what to pass for a value of one argument that was not kept, and adds its choice to `notes`."""

    def __init__(self, app: ModuleType, name: str, default: object, notes: list[str]) -> None:
        self._app, self._name, self._default, self._notes = app, name, default, notes

    def __call__(self, form: dict[str, Any]) -> Any:
        if form.get("global") and form["type"] not in _FILLED_IN_BY_GRADIO:  # Such as `self`, or a model.
            module, name = form["global"]
            namespace = vars(self._app if module == "__main__" else sys.modules.get(module, self._app))
            if type(value := namespace.get(name)).__qualname__ != form["type"]:
                raise _NotDefined(
                    f"The call cannot be replayed, because {self._name} was the global {name} of {module}, "
                    f"and importing the app defines no {form['type']} of that name."
                )
            self._notes.append(f"{self._name}: the app's own {name} is used.")
            return value
        if form["is"] == "secret" or form.get("type") in _FILLED_IN_BY_GRADIO:
            has_default = self._default is not inspect.Parameter.empty
            if form.get("type") != "Progress":
                used = "Its default" if has_default else "None"
                self._notes.append(f"{self._name} is {arguments.describe(form)}. {used} is used.")
            return self._default if has_default else None
        rule = " An object can be replayed only if it is a global of the app." * (form["is"] == "object")
        raise GPUDashError(
            f"The call cannot be replayed, because {self._name} is {arguments.describe(form)}.{rule}"
        )


def _run_to_end(function: Callable[..., Any], args: Args, kwargs: Kwargs) -> None:
    async def drain(items: Any) -> None:
        async for _ in items:
            pass

    result = function(*args, **kwargs)
    if inspect.isgeneratorfunction(function):
        collections.deque(result, maxlen=0)
    elif inspect.iscoroutinefunction(function):
        asyncio.run(result)
    elif inspect.isasyncgenfunction(function):
        asyncio.run(drain(result))


if __name__ == "__main__":
    try:
        sys.exit(replay(InputFile(Path(sys.argv[1])), Path(sys.argv[2])))
    except GPUDashError as refusal:
        common.say(str(refusal))
        sys.exit(_CANNOT_REPLAY)
