"""The runners, which run a function on a thread, in an asyncio task, in a forked worker or on ZeroGPU."""
