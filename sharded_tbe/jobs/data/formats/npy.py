"""TorchRec's preprocessed Criteo: NAME_labels.npy, NAME_dense.npy and NAME_sparse.npy.

MLPerf's NAME_sparse_multi_hot.npz, with a `[rows, ids]` array for each feature, is read instead of
the last if it is there.
"""

import struct
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from sharded_tbe.errors import InvalidValueError
from sharded_tbe.jobs.config.data import DataConfig
from sharded_tbe.jobs.data.formats.base import BLOCK_ROWS, Block, find_columns, row_place

PARTS = ("_labels.npy", "_dense.npy", "_sparse.npy", "_sparse_multi_hot.npz")

# Each block maps its arrays anew, so that the pages that were read leave the process.
Mapper = Callable[[], np.ndarray]


def stem(path: Path) -> str:
    """The NAME that the files share."""
    for part in PARTS:
        if path.name.endswith(part):
            return path.name.removesuffix(part)
    raise InvalidValueError(f"{path}: the name must end in one of {', '.join(PARTS)}")


class NpyFile:
    """Its columns are named label, I1, I2, ... and C1, C2, ..."""

    def __init__(self, path: Path, columns: list[str], config: DataConfig) -> None:
        self.path = path.with_name(f"{stem(path)}_*")
        labels, dense, sparse, lists = (path.with_name(stem(path) + part) for part in PARTS)
        ids = _members(lists) if lists.exists() else [_mapper(sparse)]
        self._arrays = [_mapper(labels), _mapper(dense), *ids]
        shapes = [array().shape for array in self._arrays]
        self._rows = shapes[0][0]
        if shapes[0][1] != 1 or any(rows != self._rows for rows, _ in shapes):
            raise InvalidValueError(
                f"{self.path}: labels, dense values and ids must have equal numbers of rows, "
                f"and one label in each, but their shapes are {shapes}"
            )
        # A column's array, and its place in it: None for a list of all of them.
        places: dict[str, tuple[int, int | None]] = {"label": (0, 0)}
        places |= {f"I{i + 1}": (1, i) for i in range(shapes[1][1])}
        if lists.exists():
            places |= {f"C{i + 1}": (2 + i, None) for i in range(len(ids))}
        else:
            places |= {f"C{i + 1}": (2, i) for i in range(shapes[2][1])}
        names = list(places)
        self._places = [places[names[i]] for i in find_columns(columns, names, self.path)]

    def count(self) -> int:
        return self._rows

    def blocks(self, start: int) -> Iterator[Block]:
        for first in range(start, self._rows, BLOCK_ROWS):
            size = min(BLOCK_ROWS, self._rows - first)
            yield Block(first, size, partial(self._take, first), partial(row_place, first))

    def _take(self, first: int, which: np.ndarray) -> list[pa.Array]:
        parts = {part: self._arrays[part]()[first + which] for part in dict(self._places)}
        return [
            pa.FixedSizeListArray.from_arrays(parts[part].ravel(), parts[part].shape[1])
            if column is None
            else pa.array(parts[part][:, column])
            for part, column in self._places
        ]


def _mapper(path: Path, offset: int = 0) -> Mapper:
    """For the .npy data that starts at `offset` in a file."""
    try:
        with path.open("rb") as file:
            file.seek(offset)
            np.lib.format.read_magic(file)
            shape, fortran, dtype = np.lib.format.read_array_header_1_0(file)
            offset = file.tell()
        if dtype.kind not in "biuf" or not dtype.isnative or len(shape) not in (1, 2):
            raise InvalidValueError(f"it must be rows of numbers, but is {dtype} of shape {shape}")
        mapper = partial(
            np.memmap, path, dtype, "r", offset, (*shape, 1)[:2], "F" if fortran else "C"
        )
        mapper()  # fails if the file is cut short
    except ValueError as error:
        raise InvalidValueError(f"{path} cannot be read as an array: {error}") from None
    return mapper


def _members(path: Path) -> list[Mapper]:
    """For the arrays "0", "1", ... of an archive."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = [archive.getinfo(f"{i}.npy") for i in range(len(archive.namelist()))]
    except (zipfile.BadZipFile, KeyError) as error:
        raise InvalidValueError(
            f"{path} cannot be read as arrays named 0, 1, ...: {error}"
        ) from None
    mappers = []
    with path.open("rb") as file:
        for member in members:
            if member.compress_type != zipfile.ZIP_STORED:
                raise InvalidValueError(
                    f"{path} is compressed, and cannot be mapped: use numpy.savez"
                )
            # A member's header ends with the sizes of two fields that come before its data.
            file.seek(member.header_offset + 26)
            sizes = struct.unpack("<HH", file.read(4))
            mappers.append(_mapper(path, file.tell() + sum(sizes)))
    return mappers
