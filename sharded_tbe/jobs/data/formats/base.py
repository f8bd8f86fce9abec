"""What the file formats have in common."""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import pyarrow as pa

from sharded_tbe.errors import InvalidValueError
from sharded_tbe.features.arrays import BadValueError, reading_column
from sharded_tbe.features.convert import convert
from sharded_tbe.features.numbers import to_labels
from sharded_tbe.features.recipe import Recipe
from sharded_tbe.jobs.data.rows import Chunks, Rows

BLOCK_ROWS = 32_768


class Selection(Protocol):
    """Some rows of a file, in a form that can be sent to a worker process."""

    def read(self) -> pa.RecordBatch:
        """Their raw values, under the names that the job has for the columns."""

    def place(self, index: int) -> str:
        """Where a person finds one of them, such as `line 7`."""


@dataclass(frozen=True)
class FileLoader:
    """Converts the selections of one file, and names the place of a bad value."""

    path: Path
    label: str
    recipe: Recipe
    # The columns that the file's folders give it, as `day=3` does.
    partitions: Mapping[str, str | None]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys([self.label, *self.recipe.columns]))

    def find_columns(self, names: Sequence[str], where: object) -> dict[str, int]:
        """The place among a file's `names` of each wanted column that is not a partition."""
        own = set(map(fold, names))
        known = [*names, *(name for name in self.partitions if fold(name) not in own)]
        places = {column: _find_column(column, known, where) for column in self.columns}
        in_file = {column: place for column, place in places.items() if place < len(names)}
        if not in_file:
            raise InvalidValueError(f"{where}: the file itself has none of the job's columns")
        return in_file

    def load(self, selections: Sequence[Selection]) -> Rows:
        batches = [selection.read() for selection in selections]
        (raw,) = pa.Table.from_batches(batches).combine_chunks().to_batches()
        for column in set(self.columns) - set(raw.schema.names):
            keys = list(self.partitions)
            value = self.partitions[keys[_find_column(column, keys, self.path)]]
            raw = raw.append_column(column, pa.repeat(pa.scalar(value, pa.string()), len(raw)))
        try:
            with reading_column(self.label, raw[self.label]):
                labels = to_labels(raw[self.label], self.recipe.dense.decimal)
            return Rows(labels, *convert(self.recipe, raw))
        except BadValueError as error:
            where = str(self.path)
            if error.index is not None:
                starts = np.cumsum([0, *map(len, batches)])
                part = int(np.searchsorted(starts, error.index, "right")) - 1
                where += f", {selections[part].place(error.index - int(starts[part]))}"
            raise InvalidValueError(f"{where}, column {error.column!r}: {error}") from None

    def describe(self, selection: Selection) -> str:
        return f"{self.path}, near {selection.place(0)}"


class File(Protocol):
    """One data file. Opening it checks that it has the job's columns."""

    loader: FileLoader

    def sections(self) -> list[int]:
        """The rows in each stretch that is best decoded from its start."""

    def streams(self, rows: range) -> Iterator[Chunks]:
        """These rows, as consecutive streams whose chunks select a `Selection`."""


def is_consecutive(numbers: np.ndarray) -> bool:
    """Whether ascending numbers leave none out."""
    return numbers[-1] - numbers[0] + 1 == len(numbers)


def fold(name: str) -> str:
    return name.strip().casefold()


def _find_column(column: str, names: Sequence[str], where: object) -> int:
    """The place of a column among `names`. Case matters only between namesakes."""
    if names.count(column) == 1:
        return names.index(column)
    folded = [fold(name) for name in names]
    found = folded.count(fold(column))
    if found > 1:
        raise InvalidValueError(f"{where}: {found} columns are named {column!r}")
    if not found:
        close = difflib.get_close_matches(fold(column), folded, n=1)
        hint = f" Did you mean {names[folded.index(close[0])]!r}?" if close else ""
        raise InvalidValueError(
            f"{where}: there is no column {column!r}.{hint} "
            f"The columns are {', '.join(map(repr, names)):.600}"
        )
    return folded.index(fold(column))
