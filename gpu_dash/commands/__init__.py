"""One module for each command of `gpu-dash`, or family of them. `add` gives a parser its options."""
