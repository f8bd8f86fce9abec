"""How a module's tables are numbered, and how a batch's bags map onto them.

Every row of a module has one *key*: its table's first key plus its id. Tables are ordered so that
those with the same tile width have one range of keys, a *bucket*, and frozen tables come last.
Buffers follow the same order, so sorted keys are sorted addresses.
"""

import itertools
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl

from sharded_tbe.tables import Pooling, Table

Sizes = int | tuple[tuple[int, ...], ...]  # one batch size, or one for each feature and rank


class Place(NamedTuple):
    """A table's line in the array that kernels read."""

    key: int  # of row 0
    rows: int
    dim: int
    offset: int  # in elements, within its tier's buffer
    tier: int  # DEVICE or HOST
    entry: int  # of row 0 in the cache's index, or -1
    seed: int
    number: int  # in the user's list of tables


DEVICE, HOST, SLOTS = range(3)
KEY, ROWS, DIM, OFFSET, TIER, ENTRY, SEED, _, PLACE = (tl.constexpr(i) for i in range(9))
# Columns of `Segments`.
FIRST_BAG, BAGS, OUT, OUT_STRIDE, TABLE, SEGMENT = (tl.constexpr(i) for i in range(6))


@dataclass(frozen=True)
class Bucket:
    width: int
    frozen: bool
    tables: range
    keys: range
    share: float  # of the features


@dataclass(frozen=True)
class Segments:
    """A batch's bags, cut into stretches that share a table and an output stride."""

    lines: np.ndarray  # [segments, SEGMENT], in the order of the bags
    array: torch.Tensor  # on the device: those lines, then the same sorted by bucket
    spans: tuple[tuple[int, int, int], ...]  # for each bucket: first line, lines, most bags
    bags: int
    most_bags: int
    shape: tuple[int, ...]  # of a pooled output


@dataclass(frozen=True)
class Ids:
    """A batch as the caller gave it."""

    indices: torch.Tensor
    offsets: torch.Tensor
    segments: Segments


class Layout:
    def __init__(
        self,
        tables: Sequence[Table],
        features: Sequence[int],
        pooling: Pooling,
        seed: int,
        in_cache: Callable[[Table], bool],
    ) -> None:
        def bucket_of(number: int) -> tuple[bool, int]:
            return tables[number].frozen, 1 << (tables[number].dim - 1).bit_length()

        self.pooling = pooling
        self.places: list[Place] = []
        self.buckets: list[Bucket] = []
        self.rows = self.cached_rows = self.trained_rows = 0
        self.elements = [0, 0]  # in each tier
        self.trained_elements = [0, 0]
        read = Counter(map(bucket_of, features))
        ordered = sorted(range(len(tables)), key=bucket_of)
        for (frozen, width), numbers in itertools.groupby(ordered, bucket_of):
            first, key = len(self.places), self.rows
            for number in numbers:
                self._append(tables[number], number, seed, in_cache(tables[number]))
            members = range(first, len(self.places))
            share = read[frozen, width] / len(features)
            self.buckets.append(Bucket(width, frozen, members, range(key, self.rows), share))
            if not frozen:
                self.trained_rows, self.trained_elements = self.rows, list(self.elements)
        self.position = np.argsort(ordered).tolist()  # of each of the user's tables
        self.features = np.array([self.position[number] for number in features])
        self.feature_dims = np.array([tables[number].dim for number in features])
        self.max_dim = max(t.dim for t in tables)
        self.vector = 4 if all(t.dim % 4 == 0 for t in tables) else 1  # divides every offset
        self.key_dtype = torch.int32 if self.rows < 2**31 - 1 else torch.int64
        self.no_key = self.rows  # sorts after every row

    def _append(self, table: Table, number: int, seed: int, cached: bool) -> None:
        tier = DEVICE if table.placement == "hbm" else HOST
        entry = self.cached_rows if cached else -1
        salt = zlib.crc32(f"{seed}/{table.name}".encode())
        self.places.append(
            Place(self.rows, table.rows, table.dim, self.elements[tier], tier, entry, salt, number)
        )
        self.rows += table.rows
        self.cached_rows += table.rows * cached
        self.elements[tier] += table.rows * table.dim

    def segments(self, sizes: Sizes, device: torch.device) -> Segments:
        dims = self.feature_dims
        shape: tuple[int, ...]
        if isinstance(sizes, int):
            tables, bags = self.features, np.full(len(dims), sizes)
            out, stride = dims.cumsum() - dims, np.full(len(dims), dims.sum())
            shape = (sizes, int(dims.sum()))
        else:  # Bags go feature by feature, and the output rank by rank.
            counts = np.array(sizes, dtype=np.int64)
            ranks = counts.shape[1]
            tables, bags, stride = self.features.repeat(ranks), counts.ravel(), dims.repeat(ranks)
            blocks = (counts * dims[:, None]).T
            out = (blocks.cumsum().reshape(blocks.shape) - blocks).T.ravel()
            shape = (int(blocks.sum()),)
        lines = np.stack([bags.cumsum() - bags, bags, out, stride, tables], axis=1)
        by_table = lines[np.argsort(tables, kind="stable")]
        spans = []
        for bucket in self.buckets:
            ends = np.searchsorted(by_table[:, -1], [bucket.tables.start, bucket.tables.stop])
            low, high = ends.tolist()
            spans.append((len(lines) + low, high - low, int(by_table[low:high, 1].max(initial=0))))
        array = torch.from_numpy(np.concatenate([lines, by_table]))
        if device.type == "cuda":
            array = array.pin_memory().to(device, non_blocking=True)
        return Segments(lines, array, tuple(spans), int(bags.sum()), int(bags.max()), shape)

    def output_shape(self, ids: Ids) -> tuple[int, ...]:
        return (ids.indices.numel(), self.max_dim) if self.pooling == "none" else ids.segments.shape

    def split(self, keys: torch.Tensor) -> list[tuple[Place, slice]]:
        """Each table's stretch of sorted `keys`."""
        edges = keys.new_tensor([p.key for p in self.places] + [self.no_key])
        ends = itertools.pairwise(torch.searchsorted(keys, edges).tolist())
        return [(place, slice(*pair)) for place, pair in zip(self.places, ends, strict=True)]
