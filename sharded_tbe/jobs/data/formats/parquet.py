"""Parquet files."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from sharded_tbe.errors import InvalidValueError
from sharded_tbe.jobs.config.data import DataConfig
from sharded_tbe.jobs.data.formats.base import BLOCK_ROWS, Block, find_columns, row_place, take


class ParquetFile:
    """A Parquet file, read a batch of rows at a time."""

    def __init__(self, path: Path, columns: list[str], config: DataConfig) -> None:
        self.path = path
        self._dictionaries: list[str] = []
        with self._open() as file:
            names = file.schema_arrow.names
            groups = range(file.num_row_groups)
            self._sizes: list[int] = [file.metadata.row_group(i).num_rows for i in groups]
            self._dictionaries = _repetitive_columns(file.metadata)
        self._columns = [names[i] for i in find_columns(columns, names, path)]

    def count(self) -> int:
        return sum(self._sizes)

    def blocks(self, start: int) -> Iterator[Block]:
        first, distinct = 0, list(dict.fromkeys(self._columns))
        with self._open() as file:
            for group, size in enumerate(self._sizes):
                if first + size <= start:
                    first += size
                    continue
                for batch in file.iter_batches(BLOCK_ROWS, [group], distinct):
                    rows = partial(take, batch.select(self._columns))
                    yield Block(first, len(batch), rows, partial(row_place, first))
                    first += len(batch)

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        try:
            # With these buffers a row group of any size streams.
            with pq.ParquetFile(
                self.path,
                buffer_size=2**18,
                pre_buffer=False,
                read_dictionary=self._dictionaries,
                page_checksum_verification=True,
            ) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            raise InvalidValueError(f"{self.path} cannot be read as Parquet: {error}") from None


def _repetitive_columns(metadata: pq.FileMetaData) -> list[str]:
    """String columns with so few distinct values that it pays to hash each of them once."""
    if not metadata.num_row_groups:
        return []
    columns = map(metadata.row_group(0).column, range(metadata.num_columns))
    return [
        column.path_in_schema
        for column in columns
        if column.physical_type == "BYTE_ARRAY"
        and column.total_uncompressed_size < 2.5 * column.num_values
    ]
