"""Moved to `sharded_tbe.embedding.updates`."""

from sharded_tbe.embedding.updates import UpdateState as Training

__all__ = ["Training"]
