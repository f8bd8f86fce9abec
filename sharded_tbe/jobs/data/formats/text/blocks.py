"""Blocks of whole lines, and what a worker does with one: count its rows, or read some."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from sharded_tbe.errors import InvalidValueError
from sharded_tbe.jobs.data.formats.text import records
from sharded_tbe.jobs.data.formats.text.records import BadLineError, Dialect, Records


class Extent(NamedTuple):
    """What counting has found in a block. A file's extents are all that a job must remember."""

    size: int  # In bytes of UTF-8.
    lines: int
    rows: int


class Block(NamedTuple):
    """Lines of a file. A worker reads them itself, unless they had to be decoded in order."""

    path: Path
    dialect: Dialect
    offset: int
    size: int
    data: np.ndarray | None = None

    def raw(self) -> bytes:
        if self.data is not None:
            return self.data.tobytes()
        with self.path.open("rb", buffering=0) as file:
            return os.pread(file.fileno(), self.size, self.offset)

    def part(self, start: int, stop: int) -> "Block":
        data = None if self.data is None else self.data[start:stop]
        return self._replace(offset=self.offset + start, size=stop - start, data=data)

    def followed_by(self, other: "Block") -> "Block":
        parts = [block.data for block in (self, other) if block.data is not None]
        data = np.concatenate(parts) if parts else None
        return self._replace(size=self.size + other.size, data=data)


class Count(NamedTuple):
    """The task of finding the extent of a block, up to the end of its last whole record.

    A mistake is a result too. It is none if the block turns out to start inside quotes.
    """

    block: Block

    def run(self) -> Extent | BadLineError:
        raw = self.block.raw()
        data = records.with_newlines(raw)
        try:
            found = records.find_records(data, self.block.dialect)
        except BadLineError as error:
            return error
        size = len(raw)
        if records.has_quotes(data, self.block.dialect) and found.lines < data.count(b"\n"):
            size = sum(map(len, raw.splitlines(keepends=True)[: found.lines]))
        return Extent(size, found.lines, len(found.starts))

    def __str__(self) -> str:
        return f"{self.block.path}, near byte {self.block.offset:,}"


class TextRows(NamedTuple):
    """A selection from a block. Only the lines of its own rows are parsed."""

    block: Block
    extent: Extent
    first_line: int
    numbers: np.ndarray

    def read(self) -> pa.RecordBatch:
        data = records.with_newlines(self.block.raw())
        try:
            text = self._own_text(data)
            batch = _parse(text, self.block.dialect, records.has_quotes(data, self.block.dialect))
        except (BadLineError, pa.ArrowInvalid):
            batch = None
        if batch is None or len(batch) != len(self.numbers):
            raise InvalidValueError(
                f"{self.block.path}, from line {self.first_line}: the file has changed since its "
                "rows were counted"
            )
        return batch

    def place(self, index: int) -> str:
        line = self.numbers[index]
        if self.extent.rows != self.extent.lines:
            line = self._records(records.with_newlines(self.block.raw())).starts[line]
        return f"line {self.first_line + line}"

    def _own_text(self, data: bytes) -> pa.Buffer:
        if len(self.numbers) == self.extent.lines:
            return pa.py_buffer(data)
        bounds = records.line_bounds(data)
        if self.extent.rows == self.extent.lines == len(bounds) - 1:
            starts, stops = self.numbers, self.numbers + 1
        else:
            found = self._records(data)
            starts, stops = found.starts[self.numbers], found.stops[self.numbers]
        # Every second one of these spans is a wanted row, and the others lie between them.
        spans = records.spans_of(data, bounds[np.stack([starts, stops], axis=1).ravel()])
        taken = spans.take(np.arange(0, len(spans), 2))
        return taken.buffers()[2].slice(0, int((bounds[stops] - bounds[starts]).sum()))

    def _records(self, data: bytes) -> Records:
        found = records.find_records(data, self.block.dialect)
        if len(found.starts) != self.extent.rows:
            raise BadLineError(0, "the number of rows has changed")
        return found


def _parse(text: pa.Buffer, dialect: Dialect, has_quotes: bool) -> pa.RecordBatch:
    """The wanted columns of lines that are all rows, as strings."""
    names = [str(place) for place in range(dialect.width)]
    wanted = [names[place] for place in dialect.places]
    table = pyarrow.csv.read_csv(
        text,
        pyarrow.csv.ReadOptions(column_names=names, block_size=len(text) + 1, use_threads=False),
        pyarrow.csv.ParseOptions(
            delimiter=dialect.delimiter,
            quote_char='"' if has_quotes else False,
            newlines_in_values=has_quotes,
        ),
        pyarrow.csv.ConvertOptions(
            include_columns=list(dict.fromkeys(wanted)),
            column_types=dict.fromkeys(wanted, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
            check_utf8=False,
        ),
    )
    table = table.select(wanted).rename_columns(list(dialect.columns)).combine_chunks()
    return table.to_batches()[0] if len(table) else pa.record_batch({})
