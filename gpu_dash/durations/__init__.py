"""`duration="auto"`: how long a call will take, learnt from the figures of its arguments."""
