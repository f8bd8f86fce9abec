"""What the planner predicts: how often rows are used, cache misses, memory and time."""
