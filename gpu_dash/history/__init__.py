"""Keeps finished calls and memory readings in a local SQLite file, and copies them to an archive."""

from .recorder import History
from .rows import Sample, StoredCall
from .store import Store

__all__ = ["History", "Sample", "Store", "StoredCall"]
