"""A running job: its loop, its steps, its reports and its checkpoints."""
