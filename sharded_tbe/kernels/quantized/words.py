"""How a quantized row lies in a device's memory: as 32-bit words, which the cache copies unread.

A row of `n` words of codes has column `p * n + w` in field `p` of word `w`, counted from the lowest
bits. So the same field of neighbouring words is a stretch of the output, and a kernel stores it
without moving a value between threads. An integer row's next word has its fp16 scale in the low
half and its bias in the high half. Zeros then fill the row up to a multiple of 16 bytes.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from sharded_tbe.kernels.buffers import BufferArgs
from sharded_tbe.kernels.launch import Tile, cdiv
from sharded_tbe.kernels.rows import Location, read_stored

WORD_BITS = tl.constexpr(32)
HALF_BITS = tl.constexpr(16)  # Codes of this size are fp16 values, and need no scale or bias.
VECTOR_WORDS = tl.constexpr(4)  # One thread loads this many at once.
_LOWEST_BIT = tl.constexpr(1)
# With these bits above it, a code reads as the float 2**23 plus the code. That is several times as
# fast as the GPU's conversion from an integer.
_FLOAT_BITS, _FLOAT_VALUE = tl.constexpr(0x4B000000), tl.constexpr(2.0**23)


def code_words(dim: int, bits: int) -> int:
    return cdiv(dim * bits, WORD_BITS.value)


def row_words(dim: int, bits: int) -> int:
    used = code_words(dim, bits) + (bits != HALF_BITS.value)
    return cdiv(used, VECTOR_WORDS.value) * VECTOR_WORDS.value


def to_words(codes: torch.Tensor, header: torch.Tensor, bits: int) -> torch.Tensor:
    """`[rows, row_words]`, from integer `[rows, dim]` codes and `[rows, 0 or 1]` header words."""
    rows, dim = codes.shape
    count, fields = code_words(dim, bits), WORD_BITS.value // bits
    codes = F.pad(codes, (0, count * fields - dim)).view(rows, fields, count)
    words = header.new_zeros(rows, row_words(dim, bits))
    for field in range(fields):
        words[:, :count] |= (codes[:, field].int() & (2**bits - 1)) << field * bits
    words[:, count : count + header.size(1)] = header
    return words


class Words(NamedTuple):
    """A block of rows as they were loaded. A row that was not wanted is all zeros."""

    codes: Tile  # [rows, width]
    header: Tile  # [rows, 1]


@triton.jit
def load_words(
    buffers: BufferArgs, location: Location, live: Tile, count: Tile, word: Tile, BITS: tl.constexpr
) -> Words:
    """`count` is the rows' `code_words`, and `word` numbers the columns of the tile."""
    whole_vectors = tl.cdiv(count, VECTOR_WORDS) * VECTOR_WORDS
    mask = live[:, None] & (word < whole_vectors)
    codes = read_stored(buffers, buffers.weights, location, word, mask)
    if BITS == HALF_BITS:
        header = tl.zeros(live.shape, tl.int32)[:, None]
    else:
        last = tl.zeros((1, 1), tl.int32) + count
        header = read_stored(buffers, buffers.weights, location, last, live[:, None])
    return Words(codes, header)


@triton.jit
def _low_half(words: Tile) -> Tile:
    return words.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def scale_and_bias(header: Tile, BITS: tl.constexpr) -> tuple[Tile, Tile]:
    """A value is its code times the first, plus the second."""
    if BITS == HALF_BITS:
        return tl.full(header.shape, 1, tl.float32), tl.zeros(header.shape, tl.float32)
    else:
        return _low_half(header), _low_half(header >> HALF_BITS)


@triton.jit
def codes_in(words: Tile, FIELD: tl.constexpr, BITS: tl.constexpr) -> Tile:
    """One field of every word, in fp32."""
    shifted = words >> FIELD * BITS
    if BITS == HALF_BITS:
        return _low_half(shifted)
    else:
        codes = shifted & (_LOWEST_BIT << BITS) - 1
        return (codes | _FLOAT_BITS).to(tl.float32, bitcast=True) - _FLOAT_VALUE
