"""Click data, from files or generated, as a stream of batches."""

from sharded_tbe.jobs.config.data import DataConfig
from sharded_tbe.jobs.data.batch import Batch
from sharded_tbe.jobs.data.columns import hash_ids
from sharded_tbe.jobs.data.dataset import Dataset

__all__ = ["Batch", "DataConfig", "Dataset", "hash_ids"]
