"""Pairs the lowest-ranked members of two arrays, without a sort and without the host."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton.language as tl

from sharded_tbe.kernels.access import add, load, store
from sharded_tbe.kernels.launch import Aligned, Kernel, Ptr, cdiv
from sharded_tbe.kernels.tiles import shared_grid

RANKS = tl.constexpr(64)
NEVER = tl.constexpr(63)  # the rank of what may not be picked
_BLOCK, _PROGRAMS = 1024, 1024


class Pairs(NamedTuple):
    """Positions in each array, ascending. Only the first `length` are set."""

    left: torch.Tensor
    right: torch.Tensor
    length: torch.Tensor


def pair_torch(left: torch.Tensor, right: torch.Tensor, checked: bool) -> Pairs:
    """Pick as many from each as both can give, lowest ranks first and then lowest positions."""
    below = [torch.bincount(r, minlength=RANKS.value).cumsum(0) for r in (left, right)]
    count = min(int(totals[NEVER.value - 1]) for totals in below)
    picks = []
    for ranks, totals in zip((left, right), below, strict=True):
        edge = int((totals < count).sum())
        taken = ranks < edge
        taken[(ranks == edge).nonzero()[: count - int(taken.sum()), 0]] = True
        picks.append(taken.nonzero()[:, 0].int())
    return Pairs(picks[0], picks[1], torch.tensor([count], dtype=torch.int32))


def pair_triton(left: torch.Tensor, right: torch.Tensor, checked: bool) -> Pairs:
    most = min(left.numel(), right.numel())
    pairs = Pairs(*(left.new_empty(n, dtype=torch.int32) for n in (most, most, 1)))
    totals = left.new_zeros(2 * RANKS.value, dtype=torch.int32)
    launches = []
    for side, ranks in enumerate((left, right)):
        grid = shared_grid(ranks.numel(), _BLOCK, _PROGRAMS)
        below = left.new_empty(grid * RANKS.value, dtype=torch.int32)
        blocks = cdiv(ranks.numel(), grid * _BLOCK)
        launches.append((grid, ranks, below, totals, side, ranks.numel(), blocks))
        _census(*launches[-1], checked=checked, BLOCK=_BLOCK)
    for launch, out in zip(launches, pairs[:2], strict=True):
        _pick(*launch, out, pairs.length, checked=checked, BLOCK=_BLOCK, PROGRAMS=_PROGRAMS)
    return pairs


@Kernel
def _census(
    ranks: Aligned, below: Ptr, totals: Ptr, side: int, size: int, blocks: int, BLOCK: tl.constexpr
) -> None:
    """Count, for this program's stretch and in total, the members at or below each rank."""
    counts = tl.zeros((RANKS,), tl.int32)
    for block in range(blocks):
        at = (tl.program_id(0) * blocks + block) * BLOCK + tl.arange(0, BLOCK)
        counts += tl.histogram(load(ranks, at, at < size, NEVER).to(tl.int32), RANKS)
    counts = tl.cumsum(counts, 0)
    rank = tl.arange(0, RANKS)
    store(below, tl.program_id(0) * RANKS + rank, counts)
    add(totals, side * RANKS + rank, counts, counts > 0)


@Kernel
def _pick(
    ranks: Aligned, below: Ptr, totals: Ptr, side: int, size: int, blocks: int, out: Ptr,
    count: Ptr, BLOCK: tl.constexpr, PROGRAMS: tl.constexpr,
) -> None:  # fmt: skip
    zero = side * 0
    wanted = tl.minimum(load(totals, zero + NEVER - 1), load(totals, zero + RANKS + NEVER - 1))
    store(count, zero, wanted, tl.program_id(0) == 0)
    mine = load(totals, side * RANKS + tl.arange(0, RANKS))
    edge = tl.sum((mine < wanted).to(tl.int32))  # all below this rank go, and `quota` at it
    quota = wanted - tl.max(tl.where(mine < wanted, mine, 0))
    program = tl.arange(0, PROGRAMS)
    earlier = program < tl.program_id(0)
    sure = tl.sum(load(below, program * RANKS + edge - 1, earlier & (edge > 0)))
    tied = tl.sum(load(below, program * RANKS + edge, earlier)) - sure
    for block in range(blocks):
        at = (tl.program_id(0) * blocks + block) * BLOCK + tl.arange(0, BLOCK)
        rank = load(ranks, at, at < size, NEVER).to(tl.int32)
        packed = (rank < edge).to(tl.int32) + ((rank == edge).to(tl.int32) << 16)
        before = tl.cumsum(packed, 0) - packed
        tie = tied + (before >> 16)
        taken = (rank < edge) | ((rank == edge) & (tie < quota))
        store(out, sure + (before & 65535) + tl.minimum(tie, quota), at, taken)
        both = tl.sum(packed)
        sure += both & 65535
        tied += both >> 16
