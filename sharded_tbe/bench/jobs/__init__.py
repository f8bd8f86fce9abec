"""Benchmarks that start from files: whole jobs, and their readers alone."""
