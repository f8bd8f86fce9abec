"""What the kernels know of a lookup's features, and how they find the row that an id stands for."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from sharded_tbe.kernels.access import load
from sharded_tbe.kernels.batch import BatchArgs
from sharded_tbe.kernels.launch import Ptr, Tile
from sharded_tbe.kernels.lookup.bounds import CheckedIds, check_ids

NOT_PRUNED = -1


class Feature(NamedTuple):
    """One feature. Kernels read these as the lines of an int64 array."""

    number: int  # Its position in a request.
    table: int  # A position in `Layout.tables`.
    rows: int  # Of its table, before any pruning.
    first_mapped: int  # Where its table starts in `FeatureArgs.mapping`, or NOT_PRUNED.
    dim: int
    words: int  # The `code_words` of a row.
    column: int  # Its first in the output.
    is_mean: int


_FIELDS = tl.constexpr(len(Feature._fields))


class FeatureArgs(NamedTuple):
    """All of a lookup's features."""

    lines: Ptr  # Sorted by the width of their tiles, and within a width in any order.
    mapping: Ptr  # The stored row of each id of the pruned tables, or -1. None if there are none.
    output_width: int
    bits: tl.constexpr  # Of a code.
    vector: tl.constexpr  # Every `dim` and `words` is a multiple of this.


@triton.jit
def load_feature(features: FeatureArgs, line: Tile) -> Feature:
    first, vector = line * _FIELDS, features.vector
    # Dividing and multiplying shows the compiler that it may use wide stores.
    return Feature(
        number=load(features.lines, first).to(tl.int32),
        table=load(features.lines, first + 1).to(tl.int32),
        rows=load(features.lines, first + 2),
        first_mapped=load(features.lines, first + 3),
        dim=load(features.lines, first + 4).to(tl.int32) // vector * vector,
        words=load(features.lines, first + 5).to(tl.int32) // vector * vector,
        column=load(features.lines, first + 6).to(tl.int32) // vector * vector,
        is_mean=load(features.lines, first + 7).to(tl.int32),
    )


@triton.jit
def stored_rows(features: FeatureArgs, feature: Feature, ids: Tile, wanted: Tile) -> CheckedIds:
    """The stored row of each id. One that was pruned is not live."""
    row, live, bad = check_ids(ids, feature.rows, wanted)
    if features.mapping is not None:
        is_mapped = live & (feature.first_mapped >= 0)
        mapped = load(features.mapping, feature.first_mapped + row, is_mapped)
        row, live = tl.where(is_mapped, mapped, row), live & (mapped >= 0)
    return CheckedIds(row, live, bad)


@triton.jit
def span_of(batch: BatchArgs, feature: Feature, size: Tile) -> tuple[Tile, Tile]:
    """The ends of a feature's ids. Even with bad offsets, all features together cover all ids."""
    first_bag = feature.number * size
    start = tl.minimum(tl.maximum(load(batch.offsets, first_bag), 0), batch.id_count)
    stop = tl.minimum(tl.maximum(load(batch.offsets, first_bag + size), 0), batch.id_count)
    start = tl.where(first_bag == 0, 0, start)
    stop = tl.where(first_bag + size == batch.bag_count, batch.id_count, stop)
    return start.to(tl.int32), stop.to(tl.int32)
