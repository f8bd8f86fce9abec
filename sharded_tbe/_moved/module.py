"""Moved to `sharded_tbe.embedding.module`."""

from sharded_tbe.embedding.module import TableBatchedEmbedding

__all__ = ["TableBatchedEmbedding"]
