"""Training jobs described by a YAML file."""
