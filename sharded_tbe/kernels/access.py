"""The loads and stores through which every kernel touches memory.

A tensor arrives as a pointer, or under `check_accesses` as a pair of its pointer and a record
(see `Kernel`). Then an access out of range is noted in the record and masked off.

Masks are compared with 0 for Triton's interpreter, in which a broadcast comparison is an integer.
"""

from __future__ import annotations

import triton
import triton.language as tl

from sharded_tbe.kernels.launch import INTERPRETED, Ptr, Tile

_COMPILED = tl.constexpr(not INTERPRETED)


@triton.jit
def base(tensor: Ptr) -> Tile:
    if isinstance(tensor, tl.tensor):
        return tensor
    else:
        return tensor[0]


@triton.jit
def _note(where: Ptr, index: Tile, mask: Tile, inside: Tile) -> Tile:
    """Store an index that is wanted but not inside, and return the mask without those."""
    if _COMPILED:  # As one elementwise op: a store or a reduction would change tiles' layouts.
        kept = tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.gt.s32 p, $3, $4; @p st.global.b64 [$1], $2; "
            "and.b32 $0, $3, $4; }",
            "=r,l,l,r,r",
            [where.to(tl.int64), index, mask.to(tl.int32), inside.to(tl.int32)],
            tl.int32,
            is_pure=True,  # It may be repeated, and is kept because its result is used.
            pack=1,
        )
        return kept != 0
    else:
        fault = (mask & ~inside) != 0
        tl.store(where + fault.to(tl.int32) * 0, index, fault)
        return mask & inside


@triton.jit
def guard(tensor: Ptr, index: Tile, mask: Tile) -> Tile:
    mask = mask != 0
    if isinstance(tensor, tl.tensor):
        return mask
    else:
        record = tensor[1]
        inside = (index >= 0) & (index < tl.load(record))
        return _note(record + 1, index.to(tl.int64), mask, inside)


@triton.jit
def load(tensor: Ptr, index: Tile, mask: Tile = True, other: Tile = 0) -> Tile:
    if isinstance(tensor, tl.tensor):
        return tl.load(tensor + index, mask != 0, other)
    else:
        return tl.load(tensor[0] + index, guard(tensor, index, mask), other)


@triton.jit
def store(tensor: Ptr, index: Tile, value: Tile, mask: Tile = True) -> None:
    if isinstance(tensor, tl.tensor):
        tl.store(tensor + index, value, mask != 0)
    else:
        tl.store(tensor[0] + index, value, guard(tensor, index, mask))


@triton.jit
def add(tensor: Ptr, index: Tile, value: Tile, mask: Tile) -> Tile:
    """Add an integer atomically, and return what was there."""
    return tl.atomic_add(base(tensor) + index, value, guard(tensor, index, mask), sem="relaxed")


@triton.jit
def halvings(count: Tile) -> Tile:
    """The steps of a binary search. Loops that carry a tile must be `for` loops: Triton's layout
    pass fails on some `while` loops that do."""
    return ((count - 1).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 126


@triton.jit
def last_at_most(
    tensor: Ptr, first: Tile, count: Tile, most: Tile, value: Tile, STRIDE: tl.constexpr
) -> Tile:
    """The last i < count with tensor[first + i * STRIDE] <= value, else 0. `most` bounds count."""
    at = (value * 0).to(tl.int32)
    for _ in range(halvings(most)):
        half = most // 2
        probe = at + half
        found = load(tensor, probe * STRIDE + first, probe < count)
        at = tl.where((probe < count) & (found <= value), probe, at)
        most -= half
    return at
