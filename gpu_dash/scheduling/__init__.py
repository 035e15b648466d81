"""Decides when, and on which device, work may run: the app's calls, commands, jobs and tests."""
