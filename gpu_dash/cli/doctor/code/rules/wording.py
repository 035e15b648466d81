"""Builds the findings of the rules."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from ... import Finding, Level
from ..tracing.records import Place, Reach
from ..tracing.values import GpuFunction

T = TypeVar("T")


def finding(level: Level, rule: str, place: Place | GpuFunction, text: str, cure: str) -> Finding:
    return Finding(level, text, cure, rule, place.file, place.line)


def failure(rule: str, place: Place, text: str, cure: str) -> Finding:
    """Return a finding about a line that fails when it runs. It is a problem only if the line always runs."""
    return finding("problem" if place.reach == Reach.ALWAYS else "warning", rule, place, text, cure)


def run_by(place: Place) -> str:
    """Return the name of the GPU function or the handler that runs the line."""
    if place.gpu_call:
        return place.gpu_call.function.name
    return place.handler.name if place.handler else "The app"


def first_of_each(items: Iterable[T], key: Callable[[T], Hashable]) -> list[T]:
    """Return the first item for each key, so that one cause gives one finding."""
    firsts: dict[Hashable, T] = {}
    for item in items:
        firsts.setdefault(key(item), item)
    return list(firsts.values())
