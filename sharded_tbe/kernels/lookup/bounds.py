"""What becomes of bad ids and offsets. The caller's tensors are never written.

A bad id stands for row 0. Id -1, and any id of a table with no rows, stands for nothing.
Offsets are clamped to the ids.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sharded_tbe.kernels.access import add, load, store
from sharded_tbe.kernels.launch import Ptr, Tile
from sharded_tbe.kernels.layout import Ids, Layout, Place


class Faults(NamedTuple):
    counts: torch.Tensor  # [tables, 2] on the device: bad ids, bad offsets
    alarm: torch.Tensor  # [1] in pinned memory, so that the host sees it without waiting


@triton.jit
def check_ids(ids: Tile, rows: Tile, live: Tile) -> Tile:
    """Returns the rows, which of them count, and which ids were bad."""
    inside = (ids >= 0) & (ids < rows)
    live = live & (ids != -1)
    return tl.where(inside, ids, 0), live & (rows > 0), live & ~inside


@triton.jit
def check_bags(offsets: Ptr, bag: Tile, live: Tile, ids: Tile, bags: Tile) -> Tile:
    """Returns each bag's start and length, and which bags were bad."""
    start = load(offsets, bag, live)
    end = load(offsets, bag + 1, live)
    bad = (start < 0) | (end < start) | (end > ids)
    bad |= ((bag == 0) & (start != 0)) | ((bag == bags - 1) & (end != ids))
    start = tl.minimum(tl.maximum(start, 0), ids)
    end = tl.minimum(tl.maximum(end, start), ids)
    return start.to(tl.int32), (end - start).to(tl.int32), live & bad


@triton.jit
def report(faults: Ptr, table: Tile, count: Tile, KIND: tl.constexpr) -> None:
    if faults is not None:
        spread = count * 0
        add(faults.counts, table * 2 + KIND + spread, count.to(tl.int64), count > 0)
        store(faults.alarm, spread, 1, count > 0)


class Stretch(NamedTuple):
    """One segment of a batch, checked."""

    place: Place
    span: slice  # of the batch's ids
    rows: torch.Tensor
    live: torch.Tensor | None  # None if every id counts
    offsets: torch.Tensor  # from 0
    out: int
    stride: int


def stretches(layout: Layout, ids: Ids, faults: Faults | None = None) -> Iterator[Stretch]:
    """The twin of the checks above."""
    count, given = len(ids.indices), ids.offsets.long()
    bad_bags = (given[:-1] < 0) | (given[1:] < given[:-1]) | (given[1:] > count)
    bad_bags[:1] |= given[0] != 0
    bad_bags[-1:] |= given[-1] != count
    any_bad = bool(bad_bags.any())
    offsets = given.clamp(0, count).cummax(0).values if any_bad else given
    for first, bags, out, stride, table in ids.segments.lines.tolist():
        if not bags:
            continue
        place, edges = layout.places[table], offsets[first : first + bags + 1]
        span = slice(int(edges[0]), int(edges[-1]))
        rows, live, bad_ids = ids.indices[span].long(), None, 0
        if len(rows) and (rows.min() < 0 or rows.max() >= place.rows):
            inside, wanted = (rows >= 0) & (rows < place.rows), rows != -1
            rows, live = rows * inside, wanted & (place.rows > 0)
            bad_ids = int((wanted & ~inside).sum())
        bad_offsets = int(bad_bags[first : first + bags].sum()) if any_bad else 0
        if faults is not None and bad_ids + bad_offsets:
            faults.counts[table] += torch.tensor([bad_ids, bad_offsets])
            faults.alarm.fill_(1)
        yield Stretch(place, span, rows, live, edges - span.start, out, stride)
