"""Moved to `sharded_tbe.embedding.step`."""

from sharded_tbe.embedding.step import Training

__all__ = ["Training"]
