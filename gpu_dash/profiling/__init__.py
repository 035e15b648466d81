"""Finds where a running call's time and memory go, and what it prints, with no change to the app's code."""

from .profiler import Profiler, follow

__all__ = ["Profiler", "follow"]
