"""Moved to `sharded_tbe.embedding.monitors`."""

from sharded_tbe.embedding.monitors import CacheReport, CacheStats

__all__ = ["CacheReport", "CacheStats"]
