"""Every choice of tile and grid size.

The order of a sum may depend on these, on a table's width and on `Layout.vector`, but on nothing
else. That keeps a table's results the same whatever its placement.
"""

from functools import cache
from typing import NamedTuple

import triton.language as tl

from sharded_tbe._util.compat import INTERPRETED
from sharded_tbe.kernels.launch import cdiv

# A run of at most this many uses of a row shares a tile with other runs.
SHORT_RUN = tl.constexpr(8)
# One program sums at most this many uses of a row. A longer run is cut, from its own start.
CHUNK = tl.constexpr(128)
# The lanes of a program, in kernels that have one lane for each id or slot.
IDS_BLOCK = 512
# The programs that go through sorted ids all add to the same counters, so there are fewer of them.
SORTED_BLOCK, SORTED_WARPS = 1024, 8
# Eight SMs saturate PCIe. Each program fills one, so that no other kernel queues behind its stores.
COPY_PROGRAMS, COPY_WARPS = 8, 32
# Late copies are rare and hold the model up, so many programs look for them.
LATE_COPY_PROGRAMS = 128

MANY_BAGS = 2**15  # About as many as a large GPU pools at once.

_WIDTH_PER_WARP = 512
_WORDS_PER_WARP, _QUANTIZED_WARPS = 128, 4
# A warp loads this many elements at once. Fewer of one row would not fill a line of the L1 cache.
_WARP_LOAD, _LEAST_COLUMNS = 128, 32
_NARROW = 32  # Rows up to this width do not fill a warp.
# A program of the backward pass takes the first number of ids if rows are wide, else the second.
_WIDE, _IDS_IF_WIDE, _IDS_IF_NARROW = 128, 32, 64
_FULL_WAVE = 4096  # About as many small programs as a large GPU runs at once.
_LEAST_IDS_PER_BACKWARD_PROGRAM = 16
_MOST_BACKWARD_PROGRAMS = 1 << 18
# With this many registers for each thread, an SM holds 32 warps.
FEW_REGISTERS = 64


class Tiles(NamedTuple):
    """How many rows of one width each kernel works on at once."""

    width: int
    warps: int
    bags: int  # Pooled together.
    columns: int  # Of each of those bags in one load, so that a warp serves them all at once.
    unroll: int  # Ids of each bag whose rows are in flight.
    gathered: int  # Rows of an unpooled lookup.
    short_runs: int  # Updated together.
    uses: int  # Gradients of one longer run that are in flight.
    chunks: int  # Chunk sums of one long run that are in flight.
    copied: int  # Rows in flight between host and device.


@cache
def tiles(width: int) -> Tiles:
    def rows(elements: int, most: int) -> int:
        return max(1, min(elements // width, most))

    bags = rows(elements=512 if width > _NARROW else 256, most=16)
    return Tiles(
        width=width,
        warps=max(1, width // _WIDTH_PER_WARP),
        bags=bags,
        columns=width if bags == 1 else min(width, max(_LEAST_COLUMNS, _WARP_LOAD // bags)),
        unroll=2 if width > _NARROW else 4,
        gathered=rows(elements=4096, most=512),
        short_runs=rows(elements=256, most=16),
        uses=max(2, rows(elements=1024, most=32)),
        chunks=max(2, rows(elements=8192, most=64)),
        copied=rows(elements=16384, most=512),
    )


def shared_grid(items: int, each: int, most: int) -> int:
    """Programs for a kernel that divides among them a count known only on the device."""
    return min(cdiv(items, each), 2 if INTERPRETED else most)


def ids_per_backward_program(ids: int, width: int) -> int:
    """Small shares of the work balance best, and a small batch is still spread over all SMs."""
    wave = min(cdiv(ids, _LEAST_IDS_PER_BACKWARD_PROGRAM), _FULL_WAVE)
    wanted = max(ids // (_IDS_IF_WIDE if width >= _WIDE else _IDS_IF_NARROW), wave)
    return max(1, cdiv(ids, shared_grid(max(wanted, 1), each=1, most=_MOST_BACKWARD_PROGRAMS)))


class QuantizedTiles(NamedTuple):
    """How many quantized rows of one width a program works on at once."""

    warps: int
    rows: int


@cache
def quantized_tiles(words: int) -> QuantizedTiles:
    """A thread takes 16 bytes of one row."""
    rows = max(1, min(_QUANTIZED_WARPS * _WORDS_PER_WARP // words, 32))
    return QuantizedTiles(warps=rows * words // _WORDS_PER_WARP, rows=rows)


def quantized_unroll(bags: int) -> int:
    """The ids of each bag whose rows are in flight, for a request of this many bags.

    A small request takes as long as its longest bag. A large one gains more from the programs that
    fit beside each other when each needs fewer registers.
    """
    return 2 if bags >= MANY_BAGS else 8
