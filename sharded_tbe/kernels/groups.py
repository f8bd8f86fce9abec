"""The buckets that one launch serves.

A kernel has a branch for each of their widths. So a module with many dims needs no more launches
than one with a single dim, and the GPU does not drain between its buckets.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import triton.language as tl

from sharded_tbe.kernels.layout import Bucket
from sharded_tbe.kernels.lowering import Bound
from sharded_tbe.kernels.tiles import Tiles, tiles


@dataclass(frozen=True, eq=False)
class BucketGroup:
    """Neighbouring buckets whose programs have the same number of warps."""

    buckets: range  # Positions in `Layout.buckets`.
    frozen: bool
    warps: int
    tiles: tuple[Tiles, ...]  # For each bucket.
    args: Bound  # The same as constants, for kernels.


def group_buckets(buckets: Sequence[Bucket], checked: bool) -> list[BucketGroup]:
    groups = []
    first = 0
    for (frozen, warps), members in itertools.groupby(buckets, _kind):
        own = tuple(tiles(bucket.width) for bucket in members)
        if checked:
            # Triton 3.6 cannot lay out a checked tile of several bags. The sums are the same.
            own = tuple(tile._replace(bags=1, columns=tile.width) for tile in own)
        args = Bound(tuple(Tiles._make(map(tl.constexpr, tile)) for tile in own))
        positions = range(first, first + len(own))
        groups.append(BucketGroup(positions, frozen, warps, own, args))
        first = positions.stop
    return groups


def _kind(bucket: Bucket) -> tuple[bool, int]:
    return bucket.frozen, tiles(bucket.width).warps
