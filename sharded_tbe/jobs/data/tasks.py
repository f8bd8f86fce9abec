"""The work that is sent to a worker: convert some rows, and lay them out as batches."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from sharded_tbe.features.bags import Bags
from sharded_tbe.jobs.data.rows import Chunk, Loader, Rows

# A task is large enough to hide the cost of each call to numpy, and small enough for many to be in
# flight. It ends at the first of these that it reaches.
TASK_BYTES = 2**23
TASK_BAGS = 2**20
TASK_BATCHES = 256


class Conversion(NamedTuple):
    """Selections that are converted in one go."""

    loader: Loader
    selections: list[Any]

    def run(self) -> Rows:
        return self.loader.load(self.selections)

    def __str__(self) -> str:
        return self.loader.describe(self.selections[0])


@dataclass
class Picks:
    """The rows of one loader's chunks that will make a `Conversion`."""

    loader: Loader
    rows: int = 0
    nbytes: int = 0
    # The numbers that are wanted from each chunk, by the chunk's `select`.
    _numbers: dict[Any, list[range | np.ndarray]] = field(default_factory=dict)

    def add(self, chunk: Chunk, numbers: range | np.ndarray) -> None:
        self._numbers.setdefault(chunk.select, []).append(numbers)
        self.rows += len(numbers)
        self.nbytes += len(numbers) * chunk.row_bytes

    def conversion(self) -> Conversion:
        selections = [
            select(np.concatenate([_as_array(part) for part in parts]))
            for select, parts in self._numbers.items()
        ]
        return Conversion(self.loader, selections)


def _as_array(numbers: range | np.ndarray) -> np.ndarray:
    return np.arange(numbers.start, numbers.stop) if isinstance(numbers, range) else numbers


class Stretch(NamedTuple):
    """Neighbouring rows of one of a task's conversions."""

    conversion: int
    start: int
    stop: int


class BatchShape(NamedTuple):
    """What all of a rank's batches have in common."""

    dense: int
    features: int
    min_rows: int  # A batch with fewer rows is padded to this many.


class BatchArrays(NamedTuple):
    """The tensors of a `Batch`, as numpy arrays."""

    dense: np.ndarray
    labels: np.ndarray
    indices: np.ndarray
    offsets: np.ndarray
    lengths: np.ndarray


class BatchTask(NamedTuple):
    """Some consecutive batches of one rank."""

    conversions: list[Conversion]
    batches: list[list[Stretch]]
    shape: BatchShape

    def run(self) -> list[BatchArrays]:
        converted = [conversion.run() for conversion in self.conversions]
        return [
            lay_out(
                [converted[index].slice(start, stop) for index, start, stop in batch], self.shape
            )
            for batch in self.batches
        ]

    def __str__(self) -> str:
        return str(self.conversions[0]) if self.conversions else "the end of the data"


def lay_out(parts: list[Rows], shape: BatchShape) -> BatchArrays:
    """One batch of these rows, with its ids by feature and then by row."""
    padding = shape.min_rows - sum(map(len, parts))
    if padding > 0:
        parts = [*parts, Rows.blank(padding, shape.dense, shape.features)]
    features = zip(*(part.sparse for part in parts), strict=True)
    ids, offsets = Bags.join([bags for feature in features for bags in feature])
    lengths = np.empty(len(offsets) - 1, np.int32)
    np.subtract(offsets[1:], offsets[:-1], out=lengths)
    return BatchArrays(
        dense=np.concatenate([part.dense for part in parts]),
        labels=np.concatenate([part.labels for part in parts]),
        indices=ids,
        offsets=offsets,
        lengths=lengths,
    )
