"""Measures memory: of whole devices, for the dashboard and the queue, and of each call, for its limit."""
