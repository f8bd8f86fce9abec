"""The training module: its arguments, the path of a step, and what it reports."""
