"""Finds the functions that Gradio or FastAPI calls for a visitor, and the arguments that they get."""

from __future__ import annotations

import ast

from ..parsing import dotted_name
from .records import Call, Handler, Reach
from .values import (
    CALLABLES,
    FALSE,
    INPUT,
    NONE,
    UNKNOWN,
    Arguments,
    Collection,
    Function,
    Object,
    Value,
    alternatives,
    collection,
    known_items,
    unwrap,
)

STATE = "gradio.State"
_VALUE = "<value>"
_FRAMEWORKS = ("gradio", "fastapi.")
_EVENTS = {"click", "submit", "change", "upload", "select", "then", "success", "stream", "release", "tick"}


def find(call: Call) -> list[Handler]:
    """Return the handlers that a call registers."""
    is_framework = call.name.startswith(_FRAMEWORKS) and "on_event" not in call.name
    if not (is_framework or (call.method in _EVENTS and "inputs" in call.arguments.keywords)):
        return []
    keywords = call.arguments.keywords
    if (
        call.name == "gradio.Examples"
        and keywords.get("cache_examples") == FALSE
        and "run_on_click" not in keywords
    ):
        return []
    position = {"gradio.on": 1, "gradio.Examples": 3}.get(call.name, 0)
    found = alternatives(call.arguments.get(position, "fn") or UNKNOWN)
    reach = Reach.DOUBTFUL if len(found) > 1 else call.place.reach
    inputs = _inputs(call, 1 if call.name == "gradio.Examples" else position + 1)
    return [Handler(function, inputs, reach) for function in found if _is_own_callable(function)]


def keep_value(component: Object, call: Call) -> None:
    """Keep the value that a component or an update was made with, since it is pickled with it."""
    if (
        call.name.startswith("gradio.")
        and (value := call.arguments.get(0, "value"))
        and not isinstance(value, CALLABLES)
    ):
        component.slots[_VALUE] = value


def _is_own_callable(value: Value) -> bool:
    has_call = isinstance(value, Object) and value.cls is not None and value.cls.find("__call__") is not None
    return has_call or isinstance(value, CALLABLES)


def _inputs(call: Call, position: int) -> list[Value] | None:
    inputs = _components(call.arguments.get(position, "inputs"))
    if (
        inputs is None
        or "additional_inputs" in call.arguments.keywords
        or call.name == "gradio.ChatInterface"
    ):
        return None
    outputs = _components(call.arguments.get(position + 1, "outputs") or NONE)
    return [
        UNKNOWN if outputs is None or each in outputs or call.name == "gradio.Examples" else each
        for each in inputs
    ]


def _components(given: Value | None) -> list[Value] | None:
    if given == NONE:
        return []
    if isinstance(given, Collection):
        return known_items(given) if given.origin != "set" else None
    return (
        [given] if isinstance(given, Object) and given.kind and given.origin.startswith("gradio.") else None
    )


def arguments_for(handler: Handler) -> Arguments:
    """Return the arguments of a call for a visitor. Gradio gives every parameter by position."""
    function, bound = unwrap(handler.function)
    inputs = list(map(_value_of, handler.inputs or ()))
    if not isinstance(function, Function) or function.node.args.vararg:
        return Arguments(tuple(inputs), {}, INPUT if handler.inputs is None else None)
    values = []
    keywords = getattr(getattr(handler.function, "arguments", None), "keywords", {})
    for parameter in function.parameters[bound:]:
        default = function.defaults.get(parameter.arg, INPUT)
        if parameter.arg in keywords:
            break
        if special := _special_value(parameter, default):
            values.append(special)
        elif parameter.arg != "gpu_context":
            values.append(inputs.pop(0) if inputs else INPUT if handler.inputs is None else default)
    return Arguments(tuple(values))


def _value_of(component: Value) -> Value:
    if (
        isinstance(component, Object)
        and component.origin == STATE
        and isinstance(component.slots.get(_VALUE), Object)
    ):
        return collection(STATE, more=collection(STATE, more=INPUT))
    return INPUT


def _special_value(parameter: ast.arg, default: Value) -> Value | None:
    """Return what Gradio passes to a parameter that it fills itself."""
    kind = dotted_name(parameter.annotation).rpartition(".")[2] if parameter.annotation else ""
    if kind in ("SelectData", "EventData", "Request", "OAuthProfile", "OAuthToken"):
        return Object(f"gradio.{kind}", is_input=True)
    return default if isinstance(default, Object) and default.origin == "gradio.Progress" else None
