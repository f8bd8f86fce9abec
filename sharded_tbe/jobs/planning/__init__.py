"""From a job to the plan of its tables."""
