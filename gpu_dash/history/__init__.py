"""Finished calls and device samples, kept in a local SQLite file."""

from .recorder import History
from .store import Sample, Store

__all__ = ["History", "Sample", "Store"]
