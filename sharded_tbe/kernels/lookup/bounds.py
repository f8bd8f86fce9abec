"""What becomes of bad ids and offsets. The caller's tensors are never written.

A bad id stands for row 0. Id -1, and any id of a table with no rows, stands for nothing.
Offsets are clamped to the ids. Ids after the last bag are padding, and no fault, if they begin
with -1.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sharded_tbe.kernels.access import add, load, store
from sharded_tbe.kernels.batch import BatchArgs, Ids, Segment
from sharded_tbe.kernels.launch import Ptr, Tile
from sharded_tbe.kernels.layout import Layout, TableLayout

NO_ID = tl.constexpr(-1)
# The columns of `Faults.counts`.
BAD_IDS, BAD_BAGS, FAULT_KINDS = (tl.constexpr(column) for column in range(3))


class Faults(NamedTuple):
    """Where the forward pass counts what was out of bounds."""

    counts: Ptr  # On the device, with a line for each table.
    alarm: Ptr  # One element in pinned memory, so that the host sees it without waiting.


class CheckedIds(NamedTuple):
    """A block of ids after the check."""

    row: Tile
    live: Tile  # Whether the id stands for a row.
    bad: Tile


class CheckedBags(NamedTuple):
    """A block of bags after the check, as stretches of `indices`."""

    start: Tile
    length: Tile
    bad: Tile


@triton.jit
def check_ids(ids: Tile, rows: Tile, live: Tile) -> CheckedIds:
    inside = (ids >= 0) & (ids < rows)
    live = live & (ids != NO_ID)
    return CheckedIds(row=tl.where(inside, ids, 0), live=live & (rows > 0), bad=live & ~inside)


@triton.jit
def check_bags(batch: BatchArgs, bag: Tile, live: Tile) -> CheckedBags:
    ids = batch.id_count
    start = load(batch.offsets, bag, live)
    end = load(batch.offsets, bag + 1, live)
    bad = (start < 0) | (end < start) | (end > ids)
    leaves_ids = live & ~bad & (bag == batch.bag_count - 1) & (end < ids)
    bad |= ((bag == 0) & (start != 0)) | (load(batch.indices, end, leaves_ids, -1) != NO_ID)
    start = tl.minimum(tl.maximum(start, 0), ids)
    end = tl.minimum(tl.maximum(end, start), ids)
    return CheckedBags(start.to(tl.int32), (end - start).to(tl.int32), live & bad)


@triton.jit
def report(faults: Faults, table: Tile, count: Tile, KIND: tl.constexpr) -> None:
    """Add `count` faults of this kind to `table`. Both may be scalars or blocks."""
    if faults is not None:
        each_lane = tl.zeros_like(count)
        add(faults.counts, table * FAULT_KINDS + KIND + each_lane, count.to(tl.int64), count > 0)
        store(faults.alarm, each_lane, 1, count > 0)


class CheckedSegment(NamedTuple):
    """One segment of a batch after the checks."""

    segment: Segment
    table: TableLayout
    span: slice  # Of the batch's `indices`.
    rows: torch.Tensor
    live: torch.Tensor | None  # Which ids stand for a row, or None if all do.
    offsets: torch.Tensor  # Into `rows`.


def checked_segments(
    layout: Layout, ids: Ids, faults: Faults | None = None
) -> Iterator[CheckedSegment]:
    """The twin of the checks above. Segments without bags are left out."""
    count, given = len(ids.indices), ids.offsets.long()
    starts, ends = given[:-1], given[1:]
    bad_bags = (starts < 0) | (ends < starts) | (ends > count)
    bad_bags[:1] |= given[0] != 0
    if 0 <= given[-1] < count:
        bad_bags[-1:] |= ids.indices[given[-1]] != NO_ID.value
    any_bad_bag = bool(bad_bags.any())
    offsets = given.clamp(0, count).cummax(0).values if any_bad_bag else given
    for segment in map(Segment._make, ids.segments.lines.tolist()):
        if not segment.bags:
            continue
        table = layout.tables[segment.table]
        bags = slice(segment.first_bag, segment.first_bag + segment.bags)
        edges = offsets[bags.start : bags.stop + 1]
        span = slice(int(edges[0]), int(edges[-1]))
        rows, live, bad_ids = ids.indices[span].long(), None, 0
        if len(rows) and (rows.min() < 0 or rows.max() >= table.rows):
            inside, wanted = (rows >= 0) & (rows < table.rows), rows != NO_ID.value
            rows, live = rows * inside, wanted & (table.rows > 0)
            bad_ids = int((wanted & ~inside).sum())
        bad_offsets = int(bad_bags[bags].sum()) if any_bad_bag else 0
        if faults is not None and bad_ids + bad_offsets:
            faults.counts[segment.table, BAD_IDS.value] += bad_ids
            faults.counts[segment.table, BAD_BAGS.value] += bad_offsets
            faults.alarm.fill_(1)
        yield CheckedSegment(segment, table, span, rows, live, edges - span.start)
