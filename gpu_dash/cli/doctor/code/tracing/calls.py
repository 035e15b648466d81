"""Follows each kind of call: of the app's own code, across to a GPU worker, or into a library."""

from __future__ import annotations

import functools

from . import environment, handlers, standard_library, tensors
from .functions import Caller
from .records import Call, GpuCall, Handler
from .values import (
    CALLABLES,
    NONE,
    UNKNOWN,
    Arguments,
    Choice,
    Class,
    Collection,
    Constant,
    Function,
    GpuFunction,
    Library,
    Member,
    Object,
    Partial,
    Value,
    alternatives,
    any_value,
    contents,
    depends_on_input,
    name_of,
    next_serial,
    unwrap,
)

_DECORATORS = {
    "spaces.GPU": False,
    "spaces.zero.decorator.GPU": False,
    "gpu_dash.zerogpu_decorator": True,
    "gpu_dash.decorator.zerogpu_decorator": True,
}
"""Maps the name of each GPU decorator to whether it is ours."""


class Tracer(Caller):
    def call(self, callee: Value, arguments: Arguments) -> Value:
        self.memory.spend(3 + len(arguments.positional) + len(arguments.keywords))
        match callee:
            case Choice(found):
                actions = [functools.partial(self.call, each, arguments) for each in found if each != NONE]
                return actions[0]() if len(actions) == 1 else self.either(callee, actions)
            case Function():
                return self.call_function(callee, arguments)
            case Partial(target, bound):
                return self.call(target, bound.followed_by(arguments))
            case GpuFunction():
                return self._call_gpu_function(callee, arguments)
            case Class(node=node):
                instance = Object(
                    node.name, "model" if tensors.is_model_class(callee) else "instance", callee
                )
                return self.initialize(instance, callee, arguments)
            case Object() if method := _own_call_method(callee):
                return self.call(self.get_attribute(callee, method), arguments)
            case Library(name) if name in _DECORATORS:
                return self._decorate_for_gpu(callee, arguments)
            case Library("super"):
                return self.call_super()
        return self._call_library(callee, arguments)

    def contents(self, values: list[Value], only_certain: bool = False) -> list[Value]:
        found = contents(values, only_certain)
        self.memory.spend(len(found))
        return found

    def give_result(self, value: Value, results: list[Value]) -> None:
        results.append(value)
        gpu_call = self.place.gpu_call
        if gpu_call is None or not self.stack or self.stack[-1][0] is not unwrap(gpu_call.function)[0]:
            return  # Only the decorated function's own results leave the worker.
        if any(map(tensors.is_cuda_tensor, self.contents([value], only_certain=True))):
            gpu_call.cuda_results.append(self.here())

    def _decorate_for_gpu(self, decorator: Library, arguments: Arguments) -> Value:
        given = tuple(value for value in arguments.positional if value != NONE)
        if not given or all(isinstance(each, Constant) for each in alternatives(given[-1])):
            return Partial(decorator, arguments._replace(positional=given))  # These are only options.
        if isinstance(given[-1], GpuFunction):
            return given[-1]
        place, is_ours = self.here(), _DECORATORS[decorator.name]
        file, line, *_ = self.decorator_place or place  # The app's own decorator may serve many functions.
        function = GpuFunction(given[-1], arguments._replace(positional=given[:-1]), is_ours, file, line)
        self.trace.gpu_functions.append((function, place))
        for name in ("check", "fallback"):
            if isinstance(helper := arguments.keywords.get(name), CALLABLES):
                self.trace.handlers.append(Handler(helper, None, place.reach, name == "fallback"))
        return function

    def _call_gpu_function(self, function: GpuFunction, arguments: Arguments) -> Value:
        first = arguments.get(0)
        if isinstance(first, CALLABLES) and not isinstance(function.target, CALLABLES):
            # What looked like an unknown function was an unknown option, as in `@spaces.GPU(SECONDS)`.
            return self.call(Library("spaces.GPU"), Arguments((UNKNOWN, first)))
        if self.place.gpu_call:
            return self.call(function.target, arguments)
        duration = function.options.get(0, "duration")
        duration = self.call(duration, arguments) if isinstance(duration, CALLABLES) else duration
        gpu_call = GpuCall(function, arguments, self.here(), next_serial(), duration)
        self.trace.gpu_calls.append(gpu_call)
        return self._call_in_worker(gpu_call)

    def _call_in_worker(self, call: GpuCall) -> Value:
        """Follow a call, then undo its changes to the web process's objects, except those that it returns."""
        call.sent = self.contents(call.arguments.values(), only_certain=True)
        call.copied = set(self.contents(call.arguments.values()))
        with self.within(gpu_call=call):
            result, changes = self.memory.attempt(lambda: self.call(call.function.target, call.arguments))
        is_stream = getattr(unwrap(call.function)[0], "is_generator", False)
        item = any_value(result) if is_stream and isinstance(result, Collection) else result
        call.received = self.contents(list(alternatives(item)), only_certain=True)
        call.returned = set(self.contents([result]))
        self.memory.merge([{slot: value for slot, value in changes.items() if slot[0] in call.returned}])
        return UNKNOWN if call.cuda_results else result

    def _call_library(self, callee: Value, arguments: Arguments) -> Value:
        owner, path = (callee.owner, callee.path) if isinstance(callee, Member) else (callee, ())
        call = Call(name_of(callee), arguments, self.here(), owner, path)
        self.trace.calls.append(call)
        self.trace.handlers += handlers.find(call)
        known = environment.RESULTS.get(call.name) or standard_library.result_of(self, call)
        return known or tensors.result_of(self, call) or _new_object(call)


def _new_object(call: Call) -> Object:
    is_input = any(map(depends_on_input, [call.owner, *call.arguments.values()]))
    is_class = isinstance(call.owner, Library) and call.method[:1].isupper()
    made = Object(call.name, "instance" if is_class else "", is_input=is_input)
    handlers.keep_value(made, call)
    return made


def _own_call_method(callee: Object) -> str | None:
    """Return the method to follow when an object is called. A model's `forward` matters only if decorated."""
    if callee.cls and callee.cls.find("__call__"):
        return "__call__"
    forward = callee.slots.get("forward") or (callee.cls and callee.cls.find("forward"))
    return "forward" if isinstance(forward, GpuFunction) else None
