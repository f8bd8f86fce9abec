"""What the file formats have in common."""

import difflib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from sharded_tbe.errors import InvalidValueError
from sharded_tbe.jobs.config.data import DataConfig

BLOCK_ROWS = 16_384


class Block(NamedTuple):
    """Neighbouring rows of a file, numbered from 0."""

    first: int  # the rows before it in the file
    size: int
    take: Callable[[np.ndarray], list[pa.Array]]  # these rows of the wanted columns
    place: Callable[[int], str]  # where a person finds this row


class File(Protocol):
    """A file's wanted columns: the label, the dense ones, then the sparse ones."""

    path: Path

    def __init__(self, path: Path, columns: list[str], config: DataConfig) -> None:
        """Check that the file has the columns."""

    def count(self) -> int:
        """The number of rows."""

    def blocks(self, start: int) -> Iterator[Block]:
        """The blocks in order. Those that end by row `start` may be left out."""


def take(batch: pa.RecordBatch, which: np.ndarray) -> list[pa.Array]:
    return (batch if len(which) == len(batch) else batch.take(which)).columns


def row_place(first: int, row: int) -> str:
    return f"row {first + row + 1}"


def fold(name: str) -> str:
    return name.strip().casefold()


def find_columns(wanted: Sequence[str], names: Sequence[str], where: object) -> list[int]:
    """The place of each wanted column among `names`. Case matters only between namesakes."""
    folded = [fold(name) for name in names]
    places = []
    for column in wanted:
        found = [i for i, name in enumerate(names) if name == column]
        found = found or [i for i, name in enumerate(folded) if name == fold(column)]
        if len(found) > 1:
            raise InvalidValueError(f"{where}: {len(found)} columns are named {column!r}")
        if not found:
            close = difflib.get_close_matches(fold(column), folded, n=1)
            hint = f" Did you mean {names[folded.index(close[0])]!r}?" if close else ""
            raise InvalidValueError(
                f"{where}: there is no column {column!r}.{hint} "
                f"The columns are {', '.join(map(repr, names)):.600}"
            )
        places += found
    return places
