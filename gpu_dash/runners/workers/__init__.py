"""Code shared by the two runners that use a forked worker: `isolate=True` and ZeroGPU."""
