"""Finished calls and device samples: in a local SQLite file, and in an archive that outlasts it."""

from .recorder import History
from .rows import Sample, StoredCall
from .store import Store

__all__ = ["History", "Sample", "Store", "StoredCall"]
