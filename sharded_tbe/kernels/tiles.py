"""Every choice of tile and grid size.

The order of a sum may depend on these, on a table's width and on `Layout.vector`, but on nothing
else: that keeps a table's results the same whatever its placement.
"""

from functools import cache
from typing import NamedTuple

from sharded_tbe.kernels.launch import INTERPRETED, cdiv

SHORT_RUN = 8  # uses of a row that share a tile with other rows
CHUNK = 128  # uses of a row that one program sums; a longer run is cut from its own start
IDS_BLOCK = 512  # for kernels with one lane for each id or slot
# Eight SMs saturate PCIe. Each program fills one, so that no other kernel queues behind its stores.
COPY_PROGRAMS, COPY_WARPS = 8, 32
PAGE_BYTES = 1 << 16  # of host memory, for which the GPU translates addresses at once


class Tiles(NamedTuple):
    warps: int
    bags: int  # pooled at once
    unroll: int  # ids of each bag in flight
    gathered: int  # rows of an unpooled lookup
    runs: int  # short runs updated at once
    uses: int  # gradients of one longer run in flight
    partials: int  # chunk sums of one long run in flight
    copied: int  # rows in flight between host and device


@cache
def tiles(width: int) -> Tiles:
    def rows(elements: int, most: int) -> int:
        return max(1, min(elements // width, most))

    return Tiles(
        warps=max(1, width // 512),
        bags=rows(512 if width > 32 else 256, 16),
        unroll=2 if width > 32 else 4,
        gathered=rows(4096, 512),
        runs=rows(256, 16),
        uses=max(2, rows(1024, 32)),
        partials=max(2, rows(8192, 64)),
        copied=rows(16384, 512),
    )


def shared_grid(items: int, each: int, most: int) -> int:
    """Programs for a kernel that divides among them a count known only on the device."""
    return min(cdiv(items, each), 2 if INTERPRETED else most)


def backward_grid(ids: int, share: float) -> int:
    """Programs for a bucket with this `share` of the features. Small shares of the work balance
    best, and a full wave is launched in case the bucket has most of the ids after all."""
    return shared_grid(max(int(ids * share / 24), min(cdiv(ids, 16), 4096)), 1, 1 << 18)
