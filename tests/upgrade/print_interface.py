"""Prints as JSON the names, signatures, defaults and flags of whichever gpu_dash is on the path."""

import argparse
import dataclasses
import inspect
import json
import re

import gpu_dash
from gpu_dash.cli import make_parser


def parameters(function):
    described = {}
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        place = each.kind.name.lower() + f" {position}" * (each.kind < each.VAR_POSITIONAL)
        described[each.name] = place if each.default is each.empty else f"{place} = {each.default!r}"
    return described


def members(kind):
    public = {name: member for name, member in vars(kind).items() if not name.startswith("_")}
    return {name: parameters(each) if inspect.isfunction(each) else {} for name, each in public.items()}


def describe(value):
    if inspect.isfunction(value):
        return parameters(value)
    if issubclass(value, Exception):
        return {base.__name__: "a base" for base in value.__mro__[1:-3]}
    if dataclasses.is_dataclass(value):
        return {"__init__": parameters(value), "is_frozen": value.__dataclass_params__.frozen}
    return members(value) | ({} if value is gpu_dash.GPUContext else {"__init__": parameters(value)})


def flags(parser):
    described = {}
    for action in parser._actions:
        # A default that depends on another flag is applied later, and only the help gives it.
        in_help = re.search(r"default: (\d+)[,)]", action.help or "")
        default = in_help[1] if action.default is None and in_help else action.default
        required = action.required and bool(action.option_strings)  # For the others, `nargs` says it.
        about = f"nargs={action.nargs} required={required} default={default}"
        for name in action.option_strings or [action.metavar or action.dest]:
            described[name] = {"is": about} | dict.fromkeys(action.choices or (), "a choice")
    return {name: about for name, about in described.items() if name not in ("-h", "--help")}


parser = make_parser()
(commands,) = (each.choices for each in parser._actions if isinstance(each, argparse._SubParsersAction))
interface = {
    "names": {name: describe(getattr(gpu_dash, name)) for name in gpu_dash.__all__},
    "settings": dataclasses.asdict(gpu_dash.Settings(home="/home")),
    "commands": {name: flags(command) for name, command in commands.items()},
}
print(json.dumps(interface, default=str))
