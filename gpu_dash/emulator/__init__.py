"""A local ZeroGPU: the real `spaces` client, with a stand-in scheduler and a real or pretend GPU."""
