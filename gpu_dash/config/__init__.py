"""Reads and validates the settings and the decorator's options."""
