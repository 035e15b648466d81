"""Summaries of the stored history."""
