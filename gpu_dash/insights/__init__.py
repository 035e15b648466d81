"""Turns recorded calls into the app's health status, summaries of the history, advice and alerts."""
