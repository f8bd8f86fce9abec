"""Moved to `sharded_tbe.embedding.shards`."""

from sharded_tbe.embedding.shards import TableShard

__all__ = ["TableShard"]
