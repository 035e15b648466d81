"""Speed and stress runs. docs/benchmarks.md has the method and the figures."""
