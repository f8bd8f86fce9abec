"""The memory of a lookup's quantized rows, and the code that reads them: on a GPU, or on a CPU."""
