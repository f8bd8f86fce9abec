"""The kernels of the cache: which rows miss, which slots they get, and moving them there."""
