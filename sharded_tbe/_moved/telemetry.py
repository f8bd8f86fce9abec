"""Moved to `sharded_tbe.embedding.statistics`."""

from sharded_tbe.embedding.statistics import CacheReport, CacheStats

__all__ = ["CacheReport", "CacheStats"]
