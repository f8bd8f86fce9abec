"""Each operation twice: in Triton for CUDA, and in plain torch for the CPU and for reading."""
