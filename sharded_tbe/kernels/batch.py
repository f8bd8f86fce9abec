"""A batch of ids as the caller gave it, and how its bags map onto tables and onto the output."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from sharded_tbe.kernels.access import last_at_most, last_at_most_nearby, load, search_steps
from sharded_tbe.kernels.launch import Ptr, Tile
from sharded_tbe.kernels.layout import Layout

# One batch size for all features, or one for each feature and rank.
BatchSizes = int | tuple[tuple[int, ...], ...]

_FIRST_ORDERING, _POOLINGS_PER_ORDERING = 3, 1024


class Segment(NamedTuple):
    """Neighbouring bags that share a table and a stride in the output.

    Kernels read these as the lines of an int64 array.
    """

    first_bag: int
    bags: int
    output_offset: int  # Of the first bag's pooled row, in elements.
    output_stride: int
    table: int  # Its position in `Layout.tables`.


FIRST_BAG, BAGS, OUTPUT_OFFSET, OUTPUT_STRIDE, TABLE = (
    tl.constexpr(Segment._fields.index(name))
    for name in ("first_bag", "bags", "output_offset", "output_stride", "table")
)
SEGMENT_FIELDS = tl.constexpr(len(Segment._fields))


class BucketSegments(NamedTuple):
    """The segments of one bucket, as a stretch of `Segments.array`."""

    first: int
    length: int
    most_bags: int  # In any one of them.


@dataclass(eq=False)
class Segments:
    """All the segments of a batch. They depend on its sizes alone, so batches share them."""

    lines: np.ndarray  # A line for each `Segment`, in the order of the bags.
    array: torch.Tensor  # On the device: those lines, and then the same again grouped by bucket.
    by_bucket: tuple[BucketSegments, ...]
    bags: int
    pooled_shape: tuple[int, ...]
    poolings: int = 0  # The forward passes that have pooled by these segments.
    is_fixed: bool = False  # Whether a CUDA graph, on any stream, may be reading `array`.

    def note_pooling(self, offsets: torch.Tensor) -> None:
        """Batches are much alike, so segments that recur are put in order now and then."""
        self.poolings += 1
        if self.poolings % _POOLINGS_PER_ORDERING == _FIRST_ORDERING and not self.is_fixed:
            self._put_longest_bags_first(offsets)

    @torch.inference_mode()  # This lets it write to `array` in whichever mode that was made.
    def _put_longest_bags_first(self, offsets: torch.Tensor) -> None:
        """No long bag should start when the others are done. The order changes no result."""
        first_bag, bags = self.array[:, FIRST_BAG.value], self.array[:, BAGS.value]
        ids = offsets.index_select(0, first_bag + bags) - offsets.index_select(0, first_bag)
        mean_length = ids / bags.clamp(min=1)
        for bucket in self.by_bucket:
            own = slice(bucket.first, bucket.first + bucket.length)
            order = mean_length[own].argsort(descending=True, stable=True)
            self.array[own] = self.array[own].index_select(0, order)


def cut_into_segments(layout: Layout, sizes: BatchSizes, device: torch.device) -> Segments:
    dims = layout.feature_dims
    shape: tuple[int, ...]
    if isinstance(sizes, int):
        tables, bags = layout.feature_tables, np.full(len(dims), sizes)
        offsets, strides = dims.cumsum() - dims, np.full(len(dims), dims.sum())
        shape = (sizes, int(dims.sum()))
    else:
        # The bags go feature by feature, and the output rank by rank.
        counts = np.array(sizes, dtype=np.int64)
        _, ranks = counts.shape
        tables, bags = layout.feature_tables.repeat(ranks), counts.ravel()
        blocks = (counts * dims[:, None]).T
        offsets = (blocks.cumsum().reshape(blocks.shape) - blocks).T.ravel()
        strides = dims.repeat(ranks)
        shape = (int(blocks.sum()),)
    lines = np.stack([bags.cumsum() - bags, bags, offsets, strides, tables], axis=1)

    by_table = lines[np.argsort(tables, kind="stable")]
    by_bucket = []
    for bucket in layout.buckets:
        edges = [bucket.tables.start, bucket.tables.stop]
        low, high = np.searchsorted(by_table[:, TABLE.value], edges).tolist()
        most_bags = int(by_table[low:high, BAGS.value].max(initial=0))
        by_bucket.append(BucketSegments(len(lines) + low, high - low, most_bags))

    array = torch.from_numpy(np.concatenate([lines, by_table]))
    if device.type == "cuda":
        array = array.pin_memory().to(device, non_blocking=True)
    return Segments(lines, array, tuple(by_bucket), int(bags.sum()), shape)


class BatchArgs(NamedTuple):
    """What kernels get of `Ids`."""

    indices: Ptr
    offsets: Ptr
    segments: Ptr
    id_count: int
    bag_count: int
    segment_count: int


class Ids(NamedTuple):
    """A batch in FBGEMM's layout: bag i holds `indices[offsets[i] : offsets[i + 1]]`."""

    indices: torch.Tensor
    offsets: torch.Tensor
    segments: Segments

    def output_shape(self, layout: Layout) -> tuple[int, ...]:
        if layout.pooling == "none":
            return self.indices.numel(), layout.max_dim
        return self.segments.pooled_shape

    def args(self) -> BatchArgs:
        indices, offsets, segments = self
        return BatchArgs(
            indices, offsets, segments.array, indices.numel(), segments.bags, len(segments.lines)
        )


@triton.jit
def segment_field(batch: BatchArgs, segment: Tile, FIELD: tl.constexpr) -> Tile:
    return load(batch.segments, segment * SEGMENT_FIELDS + FIELD)


@triton.jit
def segment_of_bag(batch: BatchArgs, bag: Tile) -> Tile:
    count = batch.segment_count
    return last_at_most(batch.segments, FIRST_BAG, count, count, bag, SEGMENT_FIELDS)


@triton.jit
def segment_of_id(batch: BatchArgs, position: Tile, live: Tile) -> tuple[Tile, Tile]:
    """The segment that holds each position of `indices`, and whether any bag holds it."""
    segment = tl.zeros_like(position)
    remaining = tl.cast(batch.segment_count, tl.int32)
    for _ in range(search_steps(batch.segment_count)):
        half = remaining // 2
        probe = segment + half
        start = load(batch.offsets, segment_field(batch, probe, FIRST_BAG))
        segment = tl.where(start <= position, probe, segment)
        remaining -= half
    return segment, live & is_in_a_bag(batch, position) & (segment_field(batch, segment, BAGS) > 0)


@triton.jit
def is_in_a_bag(batch: BatchArgs, position: Tile) -> Tile:
    return (position >= load(batch.offsets, 0)) & (position < load(batch.offsets, batch.bag_count))


@triton.jit
def bags_of_block(batch: BatchArgs, first: Tile, BLOCK: tl.constexpr) -> tuple[Tile, Tile]:
    """The bag and the segment of each of BLOCK positions of `indices`, from `first` on."""
    position, last = first + tl.arange(0, BLOCK), first + BLOCK - 1
    bag = last_at_most_nearby(batch.offsets, 0, batch.bag_count, position, first, last, 1)
    low, high, count = tl.min(bag), tl.max(bag), batch.segment_count
    return bag, last_at_most_nearby(
        batch.segments, FIRST_BAG, count, bag, low, high, SEGMENT_FIELDS
    )
