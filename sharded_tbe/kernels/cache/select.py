"""The third step in a sweep: pick as many misses as victims, lowest priorities first.

There are few priorities, so a histogram finds the threshold. Nothing is sorted, and no count goes
to the host.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton.language as tl

from sharded_tbe.kernels.access import add, load, store
from sharded_tbe.kernels.launch import Aligned, Ptr, cdiv, kernel
from sharded_tbe.kernels.tiles import shared_grid
from sharded_tbe.sizing import NEXT_USES

PRIORITIES = tl.constexpr(64)
NEVER = tl.constexpr(PRIORITIES.value - 1)  # The priority of what may not be picked.
# Below that come the rows that queued batches will use, from the next batch down to the latest.
MOST_PRIORITY = tl.constexpr(NEVER.value - NEXT_USES - 1)  # Of any other row in a slot.

_BLOCK, _MOST_PROGRAMS = 1024, 1024
# A block makes two counts in one scan, as the halves of an int32.
_HALF_BITS = tl.constexpr(16)
_HALF_MASK = tl.constexpr((1 << _HALF_BITS.value) - 1)


class Pairs(NamedTuple):
    """The positions that were picked. Only the first `length` are set."""

    misses: Ptr
    victims: Ptr
    length: Ptr  # One element.


def pair_torch(misses: torch.Tensor, victims: torch.Tensor, most: int, checked: bool) -> Pairs:
    """Pick as many from each list of priorities as both can give, up to `most`.

    Ties go to the low positions, and the results ascend.
    """
    candidates = (misses, victims)
    at_most = [torch.bincount(each, minlength=PRIORITIES.value).cumsum(0) for each in candidates]
    wanted = min(most, *(int(totals[NEVER.value - 1]) for totals in at_most))

    def pick(priorities: torch.Tensor, totals: torch.Tensor) -> torch.Tensor:
        threshold = int((totals < wanted).sum())
        taken = priorities < threshold
        ties = (priorities == threshold).nonzero().flatten()
        taken[ties[: wanted - int(taken.sum())]] = True
        return taken.nonzero().flatten().int()

    picked_misses, picked_victims = map(pick, candidates, at_most)
    return Pairs(picked_misses, picked_victims, torch.tensor([wanted], dtype=torch.int32))


class _Candidates(NamedTuple):
    """One of the two lists, and the counts of its members at or below each priority."""

    priorities: Aligned
    size: int
    blocks_per_program: int
    counts: Ptr  # For each program's stretch.
    totals: Ptr  # For the whole list.


def pair_triton(misses: torch.Tensor, victims: torch.Tensor, most: int, checked: bool) -> Pairs:
    def integers(size: int) -> torch.Tensor:
        return misses.new_empty(size, dtype=torch.int32)

    def count(priorities: torch.Tensor, totals: torch.Tensor) -> _Candidates:
        size = priorities.numel()
        programs = shared_grid(size, _BLOCK, _MOST_PROGRAMS)
        counts = integers(programs * PRIORITIES.value)
        candidates = _Candidates(priorities, size, cdiv(size, programs * _BLOCK), counts, totals)
        _count_priorities(programs, candidates, checked=checked, BLOCK=_BLOCK)
        return candidates

    def pick(candidates: _Candidates, other: _Candidates) -> torch.Tensor:
        picked = integers(most)
        _pick(
            shared_grid(candidates.size, _BLOCK, _MOST_PROGRAMS),
            candidates,
            other.totals,
            picked,
            length,
            most,
            checked=checked,
            BLOCK=_BLOCK,
            PROGRAMS=_MOST_PROGRAMS,
        )
        return picked

    length = integers(1)
    miss_totals, victim_totals = misses.new_zeros(2, PRIORITIES.value, dtype=torch.int32)
    of_misses, of_victims = count(misses, miss_totals), count(victims, victim_totals)
    return Pairs(pick(of_misses, of_victims), pick(of_victims, of_misses), length)


@kernel
def _count_priorities(candidates: _Candidates, BLOCK: tl.constexpr) -> None:
    """A program counts its own stretch of the list, and adds that to the totals."""
    first_block = tl.program_id(0) * candidates.blocks_per_program
    counts = tl.zeros((PRIORITIES,), tl.int32)
    for block in range(candidates.blocks_per_program):
        position = (first_block + block) * BLOCK + tl.arange(0, BLOCK)
        priorities = load(candidates.priorities, position, position < candidates.size, NEVER)
        counts += tl.histogram(priorities.to(tl.int32), PRIORITIES)
    counts = tl.cumsum(counts, 0)
    priority = tl.arange(0, PRIORITIES)
    store(candidates.counts, tl.program_id(0) * PRIORITIES + priority, counts)
    add(candidates.totals, priority, counts, counts > 0)


@kernel
def _pick(
    candidates: _Candidates,
    other_totals: Ptr,
    picked: Ptr,
    length: Ptr,
    most: int,
    BLOCK: tl.constexpr,
    PROGRAMS: tl.constexpr,
) -> None:
    """Take every member below the threshold, and the first `quota` of those tied at it."""
    wanted = tl.minimum(load(candidates.totals, NEVER - 1), load(other_totals, NEVER - 1))
    wanted = tl.minimum(wanted, most)
    store(length, 0, wanted, tl.program_id(0) == 0)
    totals = load(candidates.totals, tl.arange(0, PRIORITIES))
    threshold = tl.sum((totals < wanted).to(tl.int32))
    quota = wanted - tl.max(tl.where(totals < wanted, totals, 0))

    # `below` and `tied` count such members before the current block, starting with those in the
    # stretches of the earlier programs.
    program = tl.arange(0, PROGRAMS)
    earlier = program < tl.program_id(0)
    at_threshold = program * PRIORITIES + threshold
    below = tl.sum(load(candidates.counts, at_threshold - 1, earlier & (threshold > 0)))
    tied = tl.sum(load(candidates.counts, at_threshold, earlier)) - below

    # Most programs take nothing when there are few misses.
    limit = tl.where(tied < quota, threshold, threshold - 1)
    takes_any = load(candidates.counts, tl.program_id(0) * PRIORITIES + limit, limit >= 0) > 0
    first_block = tl.program_id(0) * candidates.blocks_per_program
    for block in range(tl.where(takes_any, candidates.blocks_per_program, 0)):
        position = (first_block + block) * BLOCK + tl.arange(0, BLOCK)
        inside = position < candidates.size
        priority = load(candidates.priorities, position, inside, NEVER).to(tl.int32)
        is_below, is_tied = priority < threshold, priority == threshold
        both = is_below.to(tl.int32) + (is_tied.to(tl.int32) << _HALF_BITS)
        before = tl.cumsum(both, 0) - both
        below_before, tied_before = below + (before & _HALF_MASK), tied + (before >> _HALF_BITS)
        taken = is_below | (is_tied & (tied_before < quota))
        store(picked, below_before + tl.minimum(tied_before, quota), position, taken)
        in_block = tl.sum(both)
        below += in_block & _HALF_MASK
        tied += in_block >> _HALF_BITS
