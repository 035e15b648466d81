"""Implements `gpu-dash jobs`, which runs the scripts in a folder when a GPU has enough free memory.

A script is always in exactly one place: the jobs folder itself, `running/`, `done/` or `failed/`. It is moved
by renaming. It leaves the jobs folder before it starts and never returns, so it cannot be lost or run twice.
"""
