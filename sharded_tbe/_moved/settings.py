"""Moved to `sharded_tbe.embedding.options`."""

from sharded_tbe.embedding.options import Settings

__all__ = ["Settings"]
