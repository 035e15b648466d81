"""Explains calls: which line took the time, which holds the memory, and what input did it."""
