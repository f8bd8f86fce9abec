"""Embedding tables that outgrow GPU memory, for PyTorch and TorchRec."""

from pathlib import Path

from sharded_tbe import errors, optim
from sharded_tbe.embedding.module import TableBatchedEmbedding
from sharded_tbe.embedding.statistics import CacheReport, CacheStats
from sharded_tbe.storage.memory import Memory
from sharded_tbe.tables import Cache, Table

__all__ = [
    "Cache",
    "CacheReport",
    "CacheStats",
    "Memory",
    "Table",
    "TableBatchedEmbedding",
    "errors",
    "optim",
]
__version__ = "0.1.0"

# The import paths of earlier releases live in a folder of their own.
__path__.append(str(Path(__file__).with_name("_moved")))
