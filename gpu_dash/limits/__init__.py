"""Enforces a running call's time and memory limits, and cleans up after a call is stopped."""
