"""Keeps the detail that explains a call: its profile, its output and, on request, its arguments."""
