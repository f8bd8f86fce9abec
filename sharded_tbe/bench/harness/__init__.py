"""What all benchmarks share: workloads, their batches, clocks and memory meters."""
