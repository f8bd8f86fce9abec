"""Moved to `sharded_tbe.embedding.options`."""

from sharded_tbe.embedding.options import ModuleOptions as Settings

__all__ = ["Settings"]
