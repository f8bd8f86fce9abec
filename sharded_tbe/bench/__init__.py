"""Benchmarks: the workloads, and their timing beside FBGEMM."""
