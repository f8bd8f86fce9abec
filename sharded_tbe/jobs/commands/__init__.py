"""What `sharded-tbe train`, `plan` and `export` do with a job once it is loaded."""
