"""A job's weights in the serving format: exports, and the deltas that update them."""
