"""`gpu-dash replay`: runs a stored failed call again. `command` finds it, and `app_process` runs it."""
