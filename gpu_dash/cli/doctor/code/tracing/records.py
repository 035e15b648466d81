"""What the tracer saw the app do. The rules read these records."""

from __future__ import annotations

import enum
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from .values import UNKNOWN, Arguments, GpuFunction, Object, Slot, Value, name_of


class Reach(enum.IntEnum):
    """How sure it is that a line runs, once its handler is called or the app starts."""

    ALWAYS = 0
    SOMETIMES = 1
    """It depends on what a visitor sends, or the app catches the line's errors."""
    DOUBTFUL = 2
    """It depends on something unknown, such as a settings file, so the line may never run."""


@dataclass(eq=False)
class Handler:
    """A function that the web process calls for a visitor."""

    function: Value
    inputs: list[Value] | None
    """The components whose values it gets, if they are known. A state that it also outputs is unknown."""
    reach: Reach
    is_fallback: bool = False
    results: list[Value] = field(default_factory=list)

    @property
    def name(self) -> str:
        return name_of(self.function)


@dataclass(eq=False)
class Loop:
    place: Place
    repeats: bool = True
    """It is false if the loop has one item, or can end early as a loop of retries does."""


class Place(NamedTuple):
    """A line, and the circumstances in which it runs."""

    file: str = ""
    line: int = 0
    handler: Handler | None = None
    """It is None while the app starts."""
    gpu_call: GpuCall | None = None
    """It is None in the web process."""
    loops: tuple[Loop, ...] = ()
    reach: Reach = Reach.ALWAYS


@dataclass(eq=False)
class GpuCall:
    """A call that takes a GPU. A call nested in another one does not."""

    function: GpuFunction
    arguments: Arguments
    place: Place
    serial: int
    """Objects with a lower serial were made in the web process."""
    duration: Value | None = None
    sent: list[Value] = field(default_factory=list)
    """What is surely pickled with the arguments."""
    received: list[Value] = field(default_factory=list)
    """What is surely pickled with the results."""
    copied: set[Value] = field(default_factory=set)
    """Everything that the arguments may hold."""
    returned: set[Value] = field(default_factory=set)
    """Everything that the results may hold."""
    cuda_results: list[Place] = field(default_factory=list)
    """The lines that return or yield a tensor on CUDA."""

    @property
    def at_decorator(self) -> Place:
        """The circumstances of this call, at the line of its function's decorator."""
        return self.place._replace(file=self.function.file, line=self.function.line)


@dataclass(eq=False)
class Call:
    """A call of code that is not the app's own."""

    name: str
    """The dotted name, such as "torch.load" or "gradio.Button().click"."""
    arguments: Arguments
    place: Place
    owner: Value = UNKNOWN
    """The object at the start of the dotted name."""
    path: tuple[str, ...] = ()
    """The attributes that lead from the owner to what is called."""
    moves_to_cuda: bool = False
    """Whether the call moves something to CUDA, or creates it there."""
    cuda_operands: list[Object] = field(default_factory=list)
    """The models and tensors on CUDA that it computes with."""
    owner_was_on_cuda: bool | None = None
    """For a call that moves a model, whether any of it was on CUDA before. It is None for other calls."""

    @property
    def method(self) -> str:
        return self.name.rpartition(".")[2]


class Access(NamedTuple):
    """A read or a write, for a visitor, of a variable, an attribute or an item."""

    target: Object
    key: Hashable
    label: str
    """What the code calls it."""
    place: Place
    serial: int
    value: Value = UNKNOWN
    accumulates: bool = False
    """Whether the write adds to what was there, as `+=` and `append` do."""

    is_change: bool = False
    """Whether the write may store something other than what was there."""

    @property
    def slot(self) -> Slot:
        return self.target, self.key


@dataclass
class Trace:
    calls: list[Call] = field(default_factory=list)
    gpu_functions: list[tuple[GpuFunction, Place]] = field(default_factory=list)
    gpu_calls: list[GpuCall] = field(default_factory=list)
    handlers: list[Handler] = field(default_factory=list)
    reads: list[Access] = field(default_factory=list)
    writes: list[Access] = field(default_factory=list)
    entered: set[Value] = field(default_factory=set)
    """The app's own functions that are called."""
    searched: set[Value] = field(default_factory=set)
    """The values on the right of an `in`."""
    spaces_import: tuple[Place, int] | None = None
    """Where `spaces` or gpu_dash is first imported, and how many of the calls come before that."""
    launch_serial: int = 0
    """Objects with a lower serial were made while the app started, so all visitors share them."""
    stopped_at: Place | None = None
    """Where the tracer reached its limits, if it did."""

    def is_shared(self, value: object) -> bool:
        """Return whether the value is an object that was made at start, and so serves all visitors."""
        return isinstance(value, Object) and value.serial < self.launch_serial
