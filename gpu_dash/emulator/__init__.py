"""A local ZeroGPU: the real `spaces` client, with stand-ins for the GPU and for the scheduler."""
