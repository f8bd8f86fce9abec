"""Checkpoints that load under any world size, sharding, placement or engine."""

from sharded_tbe.checkpoint.contents import table_shards
from sharded_tbe.checkpoint.loading import load
from sharded_tbe.checkpoint.reading import Reader
from sharded_tbe.checkpoint.writing import save
from sharded_tbe.embedding.shards import TableShard

__all__ = ["Reader", "TableShard", "load", "save", "table_shards"]
