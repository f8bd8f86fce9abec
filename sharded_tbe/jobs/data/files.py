"""Files as a source of rows: find them, and convert their columns."""

import glob
import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from sharded_tbe.errors import InvalidValueError, MissingFileError
from sharded_tbe.jobs.config.data import DataConfig
from sharded_tbe.jobs.data.columns import BadValueError, to_bags, to_dense, to_labels
from sharded_tbe.jobs.data.formats import npy
from sharded_tbe.jobs.data.formats.base import Block, File
from sharded_tbe.jobs.data.formats.parquet import ParquetFile
from sharded_tbe.jobs.data.formats.text import TextFile
from sharded_tbe.jobs.data.rows import Chunk, Rows

_BINARY: dict[str, type[File]] = {".parquet": ParquetFile, ".npy": npy.NpyFile}


def find_files(key: str, patterns: str | list[str] | None, file_format: str) -> list[Path]:
    """The files that the setting `key` names, each once, with day_2 before day_10."""
    if not patterns:
        raise InvalidValueError(
            f"{key} is not set: add {key}=FILE to the command, or set it in the YAML"
        )
    files: dict[Path, Path] = {}
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        path = Path(pattern).expanduser()
        matches = [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True))
        found = [file for match in matches for file in _within(match, f".{file_format}")]
        if not found:
            cause = "has no data files" if path.exists() else "does not exist, and matches no file"
            raise MissingFileError(f"{key}: {pattern} {cause}")
        for file in sorted(found, key=_natural_order):
            if not file.is_file():
                raise InvalidValueError(
                    f"{key}: {file} is not a regular file that can be read again"
                )
            if file.suffix in (".npy", ".npz"):
                file = file.with_name(npy.stem(file) + npy.PARTS[0])
            files.setdefault(file.resolve(), file)
    return list(files.values())


def _within(path: Path, suffix: str) -> list[Path]:
    """A file, or a directory's files but for Spark's markers and hidden ones."""
    if not path.is_dir():
        return [path]
    children = [child for child in path.iterdir() if not child.name.startswith((".", "_"))]
    files = [file for child in children for file in _within(child, suffix)]
    return (suffix in _BINARY and [file for file in files if file.suffix == suffix]) or files


def _natural_order(path: Path) -> tuple[list[str | int], Path]:
    parts = re.split(r"([0-9]+)", str(path))
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], path


class Files:
    """The rows of several files, one after another."""

    def __init__(self, paths: list[Path], config: DataConfig, features: Mapping[str, int]) -> None:
        self._config = config
        self._features = [(rows, config.feature(name)) for name, rows in features.items()]
        sparse = [config.feature(name).column or name for name in features]
        self._columns = [config.label, *config.dense_columns, *sparse]
        default = _BINARY.get(f".{config.format}", TextFile)
        self._files = [
            _BINARY.get(path.suffix, default)(path, self._columns, config) for path in paths
        ]

    def count(self) -> int:
        rows = sum(file.count() for file in self._files)
        if not rows:
            raise self._no_rows()
        return rows

    def chunks(self, start: int) -> Iterator[Chunk]:
        empty = not start
        for file in self._files:
            if start and start >= file.count():
                start -= file.count()
                continue
            for block in file.blocks(start):
                if span := range(block.size)[max(start - block.first, 0) :]:
                    empty = False
                    yield Chunk(span, partial(self._load, file, block))
            start = 0
        if empty:
            raise self._no_rows()

    def _no_rows(self) -> InvalidValueError:
        others = " or in the files after it" if len(self._files) > 1 else ""
        return InvalidValueError(f"there are no rows in {self._files[0].path}{others}")

    def _load(self, file: File, block: Block, which: np.ndarray) -> Rows:
        config, prepared = self._config, isinstance(file, npy.NpyFile)
        mode = config.ids or ("modulo" if prepared else "hash")
        columns = zip(self._columns, block.take(which), strict=True)
        dense = np.empty((config.num_dense, len(which)), np.float32)
        bags = []
        try:
            name, column = next(columns)
            labels = to_labels(column)
            for values in dense:
                name, column = next(columns)
                values[:] = to_dense(column)
            for rows, feature in self._features:
                name, column = next(columns)
                bags.append(to_bags(column, rows, feature.ids or mode, feature))
        except BadValueError as error:
            place = block.place(int(which[error.index]))
            raise InvalidValueError(f"{file.path}, {place}, column {name!r}: {error}") from None
        except pa.ArrowNotImplementedError:
            raise InvalidValueError(
                f"{file.path}, column {name!r}: values of type {column.type} cannot be used here"
            ) from None
        dense.view(np.int32)[...] *= ~np.isnan(dense)  # NaN to 0, without a branch
        if (config.dense_transform or ("none" if prepared else "log")) == "log":
            dense = np.copysign(np.log1p(np.abs(dense)), dense)
        return Rows(labels, dense.T.copy(), bags)
