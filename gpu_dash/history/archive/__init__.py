"""Copies history to a folder that survives a restart, and reads it back."""
