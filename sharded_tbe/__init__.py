"""Embedding tables that outgrow GPU memory, for PyTorch and TorchRec."""

from sharded_tbe import optim
from sharded_tbe.module import TableBatchedEmbedding
from sharded_tbe.storage.buffers import Memory
from sharded_tbe.tables import Cache, Table
from sharded_tbe.telemetry import CacheReport, CacheStats

__all__ = [
    "Cache",
    "CacheReport",
    "CacheStats",
    "Memory",
    "Table",
    "TableBatchedEmbedding",
    "optim",
]
