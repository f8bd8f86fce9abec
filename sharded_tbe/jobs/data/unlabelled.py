"""Files to be scored: a job's readers, with an export's recipe and no label."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa

from sharded_tbe.features.recipe import FileKind, Recipe
from sharded_tbe.jobs.config.data import DataConfig
from sharded_tbe.jobs.data.files import open_file
from sharded_tbe.jobs.data.formats import npy, parquet
from sharded_tbe.jobs.data.formats.base import (
    KeyedConversion,
    KeyedInputs,
    WantedColumns,
    plain_type,
)
from sharded_tbe.jobs.data.paths import data_bytes
from sharded_tbe.jobs.data.pool import workers_for
from sharded_tbe.jobs.data.rows import NO_END


class UnlabelledFiles:
    """The rows of `paths`, in order. Construction checks the files' columns.

    `config` says only how text is written. `keys` are columns that are passed on as they are.
    """

    def __init__(
        self, paths: list[Path], config: DataConfig, recipe: Recipe, keys: Sequence[str]
    ) -> None:
        self._workers = workers_for(config, data_bytes(paths))
        wanted = WantedColumns(None, recipe, tuple(keys))
        self._files = [
            open_file(path, _kind_of(path), wanted, config, self._workers) for path in paths
        ]

    def key_type(self, key: str) -> pa.DataType:
        """A type for a key's values in all of the files. It is text if theirs have no other."""
        schemas = [pa.schema([(key, plain_type(file.column_type(key)))]) for file in self._files]
        try:
            (common,) = pa.unify_schemas(schemas, promote_options="permissive").types
        except (pa.ArrowTypeError, pa.ArrowInvalid):
            return pa.string()
        return pa.string() if pa.types.is_null(common) else common

    def batches(self, max_rows: int) -> Generator[KeyedInputs, None, None]:
        """One pass. The workers stay only a few batches ahead, so its memory is bounded."""
        with (
            self._workers,
            closing(self._conversions(max_rows)) as tasks,
            closing(self._workers.map(self._workers.call, tasks)) as results,
        ):
            yield from results

    def _conversions(self, max_rows: int) -> Generator[KeyedConversion, None, None]:
        for file in self._files:
            for stream in file.streams(range(NO_END)):
                with closing(stream):
                    for chunk in stream:
                        for numbers in _parts(chunk.span, max_rows):
                            yield KeyedConversion(file.loader, chunk.select(numbers))


def _parts(rows: range, size: int) -> Iterator[np.ndarray]:
    for start in range(rows.start, rows.stop, size):
        yield np.arange(start, min(start + size, rows.stop))


def _kind_of(path: Path) -> FileKind:
    """A file's own kind, which need not be that of the files that trained the model."""
    if path.suffix in npy.SUFFIXES:
        return "npy"
    return "parquet" if parquet.is_parquet(path) else "text"
