"""`gpu-dash jobs`: a folder of scripts, run as cards have room.

A script is in exactly one of the folder itself, `running/`, `done/` and `failed/`, and moves by renaming. It
leaves the folder before it starts and never goes back, so it cannot be lost or run twice.
"""
