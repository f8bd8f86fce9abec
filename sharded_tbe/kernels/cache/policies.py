"""The eviction policies. To add one, add it to POLICIES here and its name to `sizing.Policy`.

A policy keeps one int16 *score* for each slot, and a small one for each row that has no slot. Its
four functions map a block of scores to a block of integers. They run on the GPU and on the CPU
alike (see `kernels/portable.py`).
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import triton.language as tl

from sharded_tbe.kernels.access import FP32_EXPONENT_BIAS, FP32_MANTISSA_BITS
from sharded_tbe.kernels.cache.select import MOST_PRIORITY
from sharded_tbe.kernels.launch import Tile
from sharded_tbe.kernels.lowering import Bound
from sharded_tbe.kernels.portable import for_triton
from sharded_tbe.sizing import Policy

# An empty slot has priority 0, so scores have those from 1 on.
MOST_USES = tl.constexpr(MOST_PRIORITY.value - 1)
_MOST_AGE = tl.constexpr(20000)
# LRU tells apart four ages in each doubling: those of the exponent and two bits of the mantissa.
_AGE_BITS = tl.constexpr(2)


class EvictionPolicy(NamedTuple):
    """How a cache scores its rows."""

    used: Callable[[Tile], Tile]  # The new score of a row that a batch uses, hit or miss.
    aged: Callable[[Tile], Tile]  # The new score of every slot, once per sweep.
    priority: Callable[[Tile], Tile]  # From 1 to MOST_PRIORITY. The lowest are evicted first.
    remembered: Callable[[Tile], Tile]  # What an evicted row keeps, from 0 to MOST_USES.
    # Whether a score counts uses. Such scores are halved now and then, can be set by `warm_cache`,
    # and give credit to dirty rows.
    counts_uses: bool


def _same(score: Tile) -> Tile:
    return score


def _zero(score: Tile) -> Tile:
    return tl.zeros_like(score)


def _one_more_use(uses: Tile) -> Tile:
    return tl.minimum(uses + 1, MOST_USES)


def _fewest_uses_first(uses: Tile) -> Tile:
    return uses + 1


def _one_sweep_older(age: Tile) -> Tile:
    return tl.minimum(age + 1, _MOST_AGE)


def _oldest_first(age: Tile) -> Tile:
    # The upper bits of a float are a piecewise linear logarithm of it.
    bits = tl.cast(tl.cast(age, tl.float32), tl.int32, bitcast=True)
    logarithm = (bits >> (FP32_MANTISSA_BITS - _AGE_BITS)) - (FP32_EXPONENT_BIAS << _AGE_BITS)
    return MOST_PRIORITY - logarithm


POLICIES: dict[Policy, EvictionPolicy] = {
    "lfu": EvictionPolicy(
        used=_one_more_use,
        aged=_same,
        priority=_fewest_uses_first,
        remembered=_same,
        counts_uses=True,
    ),
    "lru": EvictionPolicy(
        used=_zero,
        aged=_one_sweep_older,
        priority=_oldest_first,
        remembered=_zero,
        counts_uses=False,
    ),
}


@cache
def policy_args(policy: EvictionPolicy) -> Bound:
    """What kernels get of a policy: the same fields, as constants."""
    fields = [for_triton(field) if callable(field) else field for field in policy]
    return Bound(EvictionPolicy._make(map(tl.constexpr, fields)))
