"""The engine, which connects the other packages, and the path from a decorated function to it."""
