"""TorchRec's preprocessed Criteo: NAME_labels.npy, NAME_dense.npy and NAME_sparse.npy."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from sharded_tbe.jobs.data.config import DataConfig
from sharded_tbe.jobs.data.formats import BLOCK_ROWS, Block, find_columns, row_place

PARTS = ("_labels.npy", "_dense.npy", "_sparse.npy")


def stem(path: Path) -> str:
    """The NAME that the three files share."""
    if not path.name.endswith(PARTS):
        raise ValueError(f"{path}: the name of a .npy file must end in {', '.join(PARTS)}")
    return path.name.rpartition("_")[0]


class NpyFile:
    """Its columns are named label, I1, I2, ... and C1, C2, ..."""

    def __init__(self, path: Path, columns: list[str], config: DataConfig) -> None:
        self.path = path.with_name(f"{stem(path)}_*.npy")
        self._paths = [path.with_name(stem(path) + part) for part in PARTS]
        labels, dense, sparse = self._map()
        if not len(labels) == len(dense) == len(sparse) or labels.shape[1] != 1:
            raise ValueError(
                f"{self.path}: labels {labels.shape}, dense {dense.shape} and sparse "
                f"{sparse.shape} must have equal numbers of rows, and one label in each"
            )
        places = {"label": (0, 0)}
        places |= {f"I{i + 1}": (1, i) for i in range(dense.shape[1])}
        places |= {f"C{i + 1}": (2, i) for i in range(sparse.shape[1])}
        names = list(places)
        self._places = [places[names[i]] for i in find_columns(columns, names, self.path)]
        self._rows = len(labels)

    def count(self) -> int:
        return self._rows

    def blocks(self, start: int) -> Iterator[Block]:
        for first in range(start, self._rows, BLOCK_ROWS):
            size = min(BLOCK_ROWS, self._rows - first)
            yield Block(first, size, partial(self._take, first), partial(row_place, first))

    def _take(self, first: int, which: np.ndarray) -> list[pa.Array]:
        # Mapped anew for each block, so that pages that were read leave the process.
        parts = [array[first + which] for array in self._map()]
        return [pa.array(parts[part][:, column]) for part, column in self._places]

    def _map(self) -> Iterator[np.ndarray]:
        for path in self._paths:
            try:
                array = np.lib.format.open_memmap(path, mode="r")
            except ValueError as error:
                raise ValueError(f"{path} cannot be read as a .npy file: {error}") from None
            if array.ndim not in (1, 2):
                raise ValueError(f"{path}: the shape must be (rows, columns), not {array.shape}")
            yield array if array.ndim == 2 else array[:, None]
