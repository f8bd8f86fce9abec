"""Parquet files.

A row group can be decoded only from its start, so Arrow's own threads decode it in the job's
process, and workers receive its columns.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sharded_tbe.errors import InvalidValueError
from sharded_tbe.jobs.data.formats import base
from sharded_tbe.jobs.data.formats.base import FileLoader, is_consecutive
from sharded_tbe.jobs.data.rows import Chunk, Chunks, overlap

MAGIC = b"PAR1"
# A stream reads the file's footer again, so small row groups share one.
MIN_STREAM_ROWS = 2**17
# Wide rows come in smaller blocks, of about this size in the file.
BLOCK_BYTES = 2**23


def is_parquet(path: Path) -> bool:
    """Whether a file claims to be Parquet, by its name or, as Hive's do, by its first bytes."""
    if path.suffix.lower() == ".parquet":
        return True
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


class DecodedRows(NamedTuple):
    """A selection whose columns have been decoded already."""

    batch: pa.RecordBatch
    numbers: np.ndarray  # The rows' numbers in the file.

    def read(self) -> pa.RecordBatch:
        return self.batch

    def place(self, index: int) -> str:
        return f"row {self.numbers[index] + 1}"


class _RowGroup(NamedTuple):
    """A row group."""

    number: int
    first: int
    rows: int
    nbytes: int


class ParquetFile:
    """A Parquet file, read a block of rows at a time."""

    def __init__(self, loader: FileLoader) -> None:
        self.loader = loader
        self._dictionaries: list[str] = []
        self._groups: list[_RowGroup] = []
        with self._open() as file:
            schema, first = file.schema_arrow, 0
            for number in range(file.num_row_groups):
                group = file.metadata.row_group(number)
                self._groups.append(_RowGroup(number, first, group.num_rows, group.total_byte_size))
                first += group.num_rows
            self._dictionaries = _repetitive_columns(file.metadata)
        places = loader.find_columns(schema.names, loader.path)
        self._fields = {column: schema.field(place) for column, place in places.items()}
        self._names = {column: field.name for column, field in self._fields.items()}

    def column_type(self, column: str) -> pa.DataType:
        return self._fields[column].type if column in self._fields else pa.string()

    def sections(self) -> list[int]:
        return [group.rows for group in self._groups]

    def streams(self, rows: range) -> Iterator[Chunks]:
        groups: list[_RowGroup] = []
        for group in self._groups:
            if overlap(rows, group.first, group.rows):
                groups.append(group)
                if group.first + group.rows - groups[0].first >= MIN_STREAM_ROWS:
                    yield self._chunks(groups, rows)
                    groups = []
        if groups:
            yield self._chunks(groups, rows)

    def _chunks(self, groups: list[_RowGroup], rows: range) -> Chunks:
        names = list(self._names.values())
        wide_schema = None
        with self._open() as file:
            for group in groups:
                size = min(base.BLOCK_ROWS, BLOCK_BYTES * group.rows // max(group.nbytes, 1) + 1)
                first = group.first
                for batch in file.iter_batches(size, [group.number], list(dict.fromkeys(names))):
                    if first >= rows.stop:
                        return
                    if span := overlap(rows, first, len(batch)):
                        batch = batch.select(names).rename_columns(list(self._names))
                        wide_schema = wide_schema or _with_wide_codes(batch.schema)
                        batch = batch if batch.schema == wide_schema else batch.cast(wide_schema)
                        row_bytes = batch.get_total_buffer_size() // len(batch)
                        yield Chunk(span, partial(_select, batch, first), self.loader, row_bytes)
                    first += len(batch)

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        path = self.loader.path
        try:
            # With these buffers a row group of any size streams.
            with pq.ParquetFile(
                path,
                buffer_size=2**18,
                pre_buffer=False,
                read_dictionary=self._dictionaries,
                page_checksum_verification=True,
            ) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            raise InvalidValueError(f"{path} cannot be read as Parquet: {error}") from None


def _select(batch: pa.RecordBatch, first: int, which: np.ndarray) -> DecodedRows:
    rows = batch.slice(which[0], len(which)) if is_consecutive(which) else batch.take(which)
    return DecodedRows(rows, first + which)


def _with_wide_codes(schema: pa.Schema) -> pa.Schema:
    """Categories with 32-bit codes, so that those of several row groups can be joined."""

    def widened(kind: pa.DataType) -> pa.DataType:
        if pa.types.is_dictionary(kind):
            return pa.dictionary(pa.int32(), kind.value_type)
        if pa.types.is_list(kind) or pa.types.is_large_list(kind):
            items = widened(kind.value_type)
            return kind if items == kind.value_type else pa.large_list(items)
        return kind

    return pa.schema([field.with_type(widened(field.type)) for field in schema])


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
