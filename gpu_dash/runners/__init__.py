"""Where a function runs: on a pooled thread or in a ZeroGPU worker, under the same guard."""
