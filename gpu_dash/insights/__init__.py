"""What the records mean: the verdict on health, and summaries of the stored history."""
