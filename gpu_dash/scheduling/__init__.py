"""Sharing dedicated GPUs between the app, commands, a folder of jobs and tests."""
