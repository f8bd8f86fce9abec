"""Where rows live: device memory, host memory and the cache."""
