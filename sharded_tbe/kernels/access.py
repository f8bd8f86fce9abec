"""The loads and stores through which every kernel touches memory.

A tensor arrives as a pointer, or under `check_accesses` as a `CheckedTensor`. Then an access out
of range is noted and masked off.

Masks are compared with 0 for Triton's interpreter, in which a broadcast comparison is an integer.
"""

from __future__ import annotations

import triton
import triton.language as tl

from sharded_tbe._util.compat import INTERPRETED
from sharded_tbe.kernels.launch import Ptr, Tile

_COMPILED = tl.constexpr(not INTERPRETED)
_WARP_LANES = tl.constexpr(32)

FP32_MANTISSA_BITS = tl.constexpr(23)
FP32_EXPONENT_BIAS = tl.constexpr(127)


@triton.jit
def base(tensor: Ptr) -> Tile:
    """The address of a tensor's first element."""
    if isinstance(tensor, tl.tensor):
        return tensor
    else:
        return tensor.pointer


@triton.jit
def _note_fault(fault: Ptr, index: Tile, mask: Tile, inside: Tile) -> Tile:
    """Store an index that is wanted but not inside, and return the mask without such indices."""
    if _COMPILED:
        # This is one elementwise operation, as a store or a reduction would change tiles' layouts.
        # It is declared pure because it may be repeated, and is kept because its result is used.
        kept = tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.gt.s32 p, $3, $4; @p st.global.b64 [$1], $2; "
            "and.b32 $0, $3, $4; }",
            "=r,l,l,r,r",
            [fault.to(tl.int64), index, mask.to(tl.int32), inside.to(tl.int32)],
            tl.int32,
            is_pure=True,
            pack=1,
        )
        return kept != 0
    else:
        outside = (mask & ~inside) != 0
        tl.store(fault + tl.zeros_like(outside.to(tl.int32)), index, outside)
        return mask & inside


@triton.jit
def guard(tensor: Ptr, index: Tile, mask: Tile) -> Tile:
    """`mask`, without the indices that lie outside a checked tensor."""
    mask = mask != 0
    if isinstance(tensor, tl.tensor):
        return mask
    else:
        wide = tl.cast(index, tl.int64)
        return _note_fault(tensor.fault, wide, mask, (wide >= 0) & (wide < tensor.size))


@triton.jit
def load(tensor: Ptr, index: Tile, mask: Tile = True, other: Tile = 0) -> Tile:
    if isinstance(tensor, tl.tensor):
        return tl.load(tensor + index, mask != 0, other)
    else:
        return tl.load(tensor.pointer + index, guard(tensor, index, mask), other)


@triton.jit
def store(tensor: Ptr, index: Tile, value: Tile, mask: Tile = True) -> None:
    if isinstance(tensor, tl.tensor):
        tl.store(tensor + index, value, mask != 0)
    else:
        tl.store(tensor.pointer + index, value, guard(tensor, index, mask))


@triton.jit
def add(tensor: Ptr, index: Tile, value: Tile, mask: Tile) -> Tile:
    """Add an integer atomically, and return what was there."""
    return tl.atomic_add(base(tensor) + index, value, guard(tensor, index, mask), sem="relaxed")


@triton.jit
def exchange(tensor: Ptr, index: Tile, value: Tile, mask: Tile) -> Tile:
    """Store an integer atomically, and return what was there."""
    return tl.atomic_xchg(base(tensor) + index, value, guard(tensor, index, mask), sem="relaxed")


@triton.jit
def lower(tensor: Ptr, index: Tile, value: Tile, mask: Tile) -> Tile:
    """Keep the smaller of two integers atomically, and return what was there."""
    return tl.atomic_min(base(tensor) + index, value, guard(tensor, index, mask), sem="relaxed")


@triton.jit
def raise_to(tensor: Ptr, index: Tile, value: Tile, mask: Tile) -> None:
    """Keep the larger of two integers atomically."""
    tl.atomic_max(base(tensor) + index, value, guard(tensor, index, mask), sem="relaxed")


@triton.jit
def search_steps(count: Tile) -> Tile:
    """The steps of a binary search over `count` items: the bits of `count - 1`.

    Searches are `for` loops because Triton's layout pass fails on some `while` loops that carry a
    block.
    """
    as_float = tl.cast(count - 1, tl.float32).to(tl.int32, bitcast=True)
    return (as_float >> FP32_MANTISSA_BITS) - (FP32_EXPONENT_BIAS - 1)


@triton.jit
def last_at_most(
    tensor: Ptr, first: Tile, count: Tile, most: Tile, value: Tile, STRIDE: tl.constexpr
) -> Tile:
    """The last i < count with tensor[first + i * STRIDE] <= value, or 0 if there is none.

    `count` may differ among lanes, and the scalar `most` is at least the largest.
    """
    found = tl.zeros(value.shape, tl.int32)
    remaining = tl.cast(most, tl.int32)
    for _ in range(search_steps(most)):
        half = remaining // 2
        probe = found + half
        item = load(tensor, probe * STRIDE + first, probe < count)
        found = tl.where((probe < count) & (item <= value), probe, found)
        remaining -= half
    return found


@triton.jit
def count_below(tensor: Ptr, first: Tile, count: Tile, value: Tile, STRIDE: tl.constexpr) -> Tile:
    """How many of `count` ascending items are below the scalar `value`. A warp searches as one."""
    high = tl.cast(count, tl.int32)
    low = tl.zeros_like(high)
    while high > low:
        step = tl.cdiv(high - low, _WARP_LANES)
        probe = low + (tl.arange(0, _WARP_LANES) + 1) * step - 1
        is_below = (probe < high) & (load(tensor, probe * STRIDE + first, probe < high) < value)
        low += tl.sum(is_below.to(tl.int32)) * step
        high = tl.minimum(high, low + step - 1)
    return low


@triton.jit
def last_at_most_nearby(
    tensor: Ptr, first: Tile, count: Tile, value: Tile, low: Tile, high: Tile, STRIDE: tl.constexpr
) -> Tile:
    """`last_at_most` of values that lie close together, from the scalar `low` to `high`.

    The program searches for those two, and each lane only between the results.
    """
    start = tl.maximum(count_below(tensor, first, count, low + 1, STRIDE) - 1, 0)
    between = tl.maximum(count_below(tensor, first, count, high + 1, STRIDE) - start, 1)
    return start + last_at_most(tensor, first + start * STRIDE, between, between, value, STRIDE)
