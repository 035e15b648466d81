"""Emulates ZeroGPU locally: the real `spaces` client, with a local scheduler and a real or fake GPU."""
