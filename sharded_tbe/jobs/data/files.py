"""Files as a source of rows."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import get_args

from sharded_tbe.errors import InvalidValueError
from sharded_tbe.jobs.config.data import DataConfig
from sharded_tbe.jobs.data.formats import npy
from sharded_tbe.jobs.data.formats.base import File, FileLoader
from sharded_tbe.jobs.data.formats.parquet import ParquetFile
from sharded_tbe.jobs.data.formats.text import counting
from sharded_tbe.jobs.data.formats.text.file import TextFile
from sharded_tbe.jobs.data.parallel.workers import Workers
from sharded_tbe.jobs.data.paths import partitions_of
from sharded_tbe.jobs.data.recipes import FileKind, recipe_for
from sharded_tbe.jobs.data.rows import NO_END, Chunks, overlap

_BINARY_KINDS: dict[str, FileKind] = {"parquet": "parquet", "npy": "npy"}


def kind_of(path: Path, config: DataConfig) -> FileKind:
    return _BINARY_KINDS.get(path.suffix[1:].lower()) or _BINARY_KINDS.get(config.format, "text")


class Files:
    """The rows of several files, one after another."""

    def __init__(
        self, paths: list[Path], config: DataConfig, features: Mapping[str, int], workers: Workers
    ) -> None:
        self.workers = workers
        self.files: list[File] = []
        recipes = {kind: recipe_for(kind, config, features) for kind in get_args(FileKind)}
        for path in paths:
            kind = kind_of(path, config)
            shown = path.with_name(f"{npy.stem(path)}_*") if kind == "npy" else path
            loader = FileLoader(shown, config.label, recipes[kind], partitions_of(path))
            if kind == "text":
                self.files.append(TextFile(loader, config, workers))
            else:
                self.files.append(
                    npy.NpyFile(path, loader) if kind == "npy" else ParquetFile(loader)
                )

    @property
    def text_files(self) -> list[TextFile]:
        return [file for file in self.files if isinstance(file, TextFile)]

    def count(self) -> int:
        rows = sum(self.sections())
        if not rows:
            others = " or in the files after it" if len(self.files) > 1 else ""
            raise InvalidValueError(f"there are no rows in {self.files[0].loader.path}{others}")
        return rows

    def sections(self) -> list[int]:
        self._count_text()
        return [size for file in self.files for size in file.sections()]

    def streams(self, rows: range) -> Iterator[Chunks]:
        if rows == range(NO_END):  # This needs no count, so text is counted as it is read.
            for file in self.files:
                yield from file.streams(rows)
            return
        self._count_text()
        first = 0
        for file in self.files:
            size = sum(file.sections())
            if wanted := overlap(rows, first, size):
                yield from file.streams(wanted)
            first += size

    def _count_text(self) -> None:
        if uncounted := [file for file in self.text_files if file.extents is None]:
            with self.workers:
                counting.count(uncounted, self.workers.count)
