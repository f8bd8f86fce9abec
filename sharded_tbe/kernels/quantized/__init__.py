"""Lookups in quantized rows, for serving. On the CPU, torch's own operators do this work."""
