"""The schema of a job's YAML file. `Job` is its root, and each section is a class."""
