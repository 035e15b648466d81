"""The `Engine`, which connects the other packages, and the code that submits each call to it."""
