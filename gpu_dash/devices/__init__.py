"""Measuring memory: whole devices for the dashboard and admission, and single calls for their limits."""
