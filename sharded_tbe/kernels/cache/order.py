"""The fourth step of a sweep: order the picked misses and victims by their rows' addresses.

This is a stable radix sort over the top bits of their keys. Unlike `torch.sort` it takes its length
from the device, so it costs almost nothing when few rows move.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sharded_tbe.kernels.access import load, store
from sharded_tbe.kernels.buffers import Buffers
from sharded_tbe.kernels.cache.select import Pairs
from sharded_tbe.kernels.launch import Ptr, Several, Tile, cdiv, kernel
from sharded_tbe.kernels.tiles import shared_grid

# Rows that lie within this many bytes of each other move as fast in any order.
_UNORDERED_BYTES = 1 << 25
_DIGIT_BITS = 5
_DIGITS = tl.constexpr(1 << _DIGIT_BITS)
_BLOCK, _MOST_PROGRAMS = tl.constexpr(128), tl.constexpr(256)


def _shifts(buffers: Buffers) -> range:
    """The lowest bit of each pass's digit."""
    row_bytes = buffers.require_cache().slot_dim * buffers.dtype.itemsize
    key_bits = buffers.layout.no_key.bit_length()
    wanted_bits = key_bits - (_UNORDERED_BYTES // row_bytes).bit_length() + 1
    lowest = max(key_bits - max(cdiv(wanted_bits, _DIGIT_BITS), 1) * _DIGIT_BITS, 0)
    return range(lowest, key_bits, _DIGIT_BITS)


def order_pairs_torch(buffers: Buffers, miss_keys: torch.Tensor, pairs: Pairs) -> Pairs:
    """`miss_keys` are `Misses.keys`. The lists of `pairs` may be overwritten."""

    def ordered(positions: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        positions = positions[: int(pairs.length)]
        return positions[(keys[positions] >> _shifts(buffers).start).argsort(stable=True)]

    slot_keys = buffers.require_cache().slot_keys
    return Pairs(ordered(pairs.misses, miss_keys), ordered(pairs.victims, slot_keys), pairs.length)


class _List(NamedTuple):
    """The misses or the victims, in one pass of the sort."""

    keys: Ptr
    positions: Ptr  # In `keys`.
    out: Ptr
    counts: Ptr  # Of each digit, in each program's stretch.


def order_pairs_triton(buffers: Buffers, miss_keys: torch.Tensor, pairs: Pairs) -> Pairs:
    programs = shared_grid(pairs.misses.numel(), _BLOCK.value, _MOST_PROGRAMS.value)

    def first_pass(positions: torch.Tensor, keys: torch.Tensor) -> _List:
        counts = positions.new_empty(programs * _DIGITS.value)
        return _List(keys, positions, torch.empty_like(positions), counts)

    slot_keys = buffers.require_cache().slot_keys
    lists: tuple[_List, ...] = (
        first_pass(pairs.misses, miss_keys),
        first_pass(pairs.victims, slot_keys),
    )
    for shift in _shifts(buffers):
        for step in (_count_digits, _place_by_digit):
            step(len(lists) * programs, lists, pairs.length, shift, checked=buffers.checked)
        lists = tuple(each._replace(positions=each.out, out=each.positions) for each in lists)
    misses, victims = lists
    return Pairs(misses.positions, victims.positions, pairs.length)


class _Stretch(NamedTuple):
    """One program's part of a list."""

    program: Tile
    busy_programs: Tile  # Those whose stretch is not empty.
    first: Tile
    stop: Tile


@triton.jit
def _stretch(length: Ptr, LISTS: tl.constexpr) -> _Stretch:
    program, count = tl.program_id(0) // LISTS, load(length, 0)
    each = tl.maximum(tl.cdiv(count, tl.num_programs(0) // LISTS * _BLOCK), 1) * _BLOCK
    stop = tl.minimum((program + 1) * each, count)
    return _Stretch(program, tl.cdiv(count, each), program * each, stop)


@triton.jit
def _read(own: _List, first: Tile, stop: Tile, shift: Tile) -> tuple[Tile, Tile]:
    """A block of positions and their digits. Past the stretch, a digit is -1."""
    live = first + tl.arange(0, _BLOCK) < stop
    position = load(own.positions, first + tl.arange(0, _BLOCK), live)
    digit = (load(own.keys, position, live) >> shift).to(tl.int32) & (_DIGITS - 1)
    return position, tl.where(live, digit, -1)


@kernel
def _count_digits(lists: Several, length: Ptr, shift: int) -> None:
    stretch = _stretch(length, len(lists))
    for i in tl.static_range(len(lists)):
        if (tl.program_id(0) % len(lists) == i) & (stretch.first < stretch.stop):
            digits = tl.arange(0, _DIGITS)
            matches = tl.zeros((_BLOCK, _DIGITS), tl.int32)
            for first in range(stretch.first, stretch.stop, _BLOCK):
                _, digit = _read(lists[i], first, stretch.stop, shift)
                matches += (digit[:, None] == digits[None, :]).to(tl.int32)
            store(lists[i].counts, stretch.program * _DIGITS + digits, tl.sum(matches, 0))


@kernel
def _place_by_digit(lists: Several, length: Ptr, shift: int) -> None:
    stretch = _stretch(length, len(lists))
    for i in tl.static_range(len(lists)):
        if (tl.program_id(0) % len(lists) == i) & (stretch.first < stretch.stop):
            _place_stretch(lists[i], stretch, shift)


@triton.jit
def _place_stretch(own: _List, stretch: _Stretch, shift: Tile) -> None:
    """A member goes after all with lower digits, and after the earlier ones with its own."""
    digits = tl.arange(0, _DIGITS)[None, :]
    program = tl.arange(0, _MOST_PROGRAMS)[:, None]
    counts = load(own.counts, program * _DIGITS + digits, program < stretch.busy_programs)
    totals = tl.sum(counts, 0)
    earlier = tl.sum(tl.where(program < stretch.program, counts, 0), 0)
    next_place = tl.cumsum(totals, 0) - totals + earlier
    for first in range(stretch.first, stretch.stop, _BLOCK):
        position, digit = _read(own, first, stretch.stop, shift)
        matches = (digit[:, None] == digits).to(tl.int32)
        place = tl.sum(matches * (next_place[None, :] + tl.cumsum(matches, 0) - 1), 1)
        store(own.out, place, position, digit >= 0)
        next_place += tl.sum(matches, 0)
