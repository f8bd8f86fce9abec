"""A lookup in quantized rows, with its bounds check, pruning and means: one launch for each width.

Every feature has the same number of bags, so nothing is uploaded for a request but its ids.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sharded_tbe.kernels.access import add, load, store
from sharded_tbe.kernels.batch import BatchArgs
from sharded_tbe.kernels.buffers import BufferArgs, Buffers
from sharded_tbe.kernels.launch import Aligned, Ptr, Tile, cdiv, kernel
from sharded_tbe.kernels.layout import FIRST_KEY, HOST
from sharded_tbe.kernels.lookup.bounds import BAD_BAGS, BAD_IDS, Faults, check_bags, report
from sharded_tbe.kernels.quantized.features import (
    Feature,
    FeatureArgs,
    load_feature,
    span_of,
    stored_rows,
)
from sharded_tbe.kernels.quantized.words import (
    WORD_BITS,
    codes_in,
    load_words,
    scale_and_bias,
)
from sharded_tbe.kernels.rows import TableInfo, locate, table_field, table_info
from sharded_tbe.kernels.tiles import IDS_BLOCK, quantized_tiles, quantized_unroll


class Stretch(NamedTuple):
    """Neighbouring lines of `FeatureArgs.lines`, which one launch serves."""

    first: int
    length: int


class Counters(NamedTuple):
    """What a lookup counts on the device."""

    faults: Faults  # With a line for each feature. None if bounds are ignored.
    host_reads: Ptr  # The ids whose rows were read in host memory. None without a cache.


class Call(NamedTuple):
    """One request."""

    batch: BatchArgs
    size: int  # The bags of each feature.
    sample_weights: Ptr
    out: Aligned


def pool(
    buffers: Buffers, features: Any, counters: Any, call: Call, width: int, lines: Stretch
) -> None:
    """Pool the features in `lines`, whose rows have at most `width` words of codes."""
    tile = quantized_tiles(width)
    _pool_words(
        cdiv(call.size, tile.rows) * lines.length,
        buffers.args,
        features,
        counters,
        call,
        lines,
        warps=tile.warps,
        checked=buffers.checked,
        BLOCK=tile.rows,
        WIDTH=width,
        UNROLL=quantized_unroll(call.batch.bag_count),
    )


def gather(
    buffers: Buffers, features: Any, counters: Any, call: Call, width: int, lines: Stretch
) -> None:
    """Copy out the row of each id, as `pool` would for bags of one."""
    tile = quantized_tiles(width)
    _gather_words(
        _span_programs(call.batch, tile.rows, lines),
        buffers.args,
        features,
        counters,
        call,
        lines,
        warps=tile.warps,
        checked=buffers.checked,
        BLOCK=tile.rows,
        WIDTH=width,
    )


def find_keys(buffers: Buffers, features: Any, call: Call, keys: Any, lines: Stretch) -> None:
    """Write the key of each id of all `lines`, or `no_key` if the cache does not serve its row."""
    _find_keys(
        _span_programs(call.batch, IDS_BLOCK, lines),
        buffers.args,
        features,
        call.batch,
        call.size,
        keys,
        lines,
        checked=buffers.checked,
        BLOCK=IDS_BLOCK,
    )


def _span_programs(batch: BatchArgs, block: int, lines: Stretch) -> int:
    """Each feature gets as many programs as would take its blocks at once if all had as many."""
    return cdiv(batch.id_count, block * lines.length) * lines.length


class _Source(NamedTuple):
    """Where one program's rows come from."""

    feature: Feature
    table: TableInfo
    word: Tile  # The number of each column of a tile.


class _Fetched(NamedTuple):
    """The rows of a block of ids."""

    codes: Tile
    header: Tile
    live: Tile  # Whether the id stands for a row.
    is_bad: Tile
    was_on_host: Tile


class _Sums(NamedTuple):
    """What a block of bags has added up so far."""

    fields: tuple[Tile, ...]  # For each field of a word, the codes times their scales.
    biases: Tile
    bad_ids: Tile
    host_reads: Tile


@triton.jit
def _place(lines: Stretch) -> tuple[Tile, Tile, Tile]:
    """This program's line, its number among the programs of that line, and how many those are."""
    programs = tl.num_programs(0) // lines.length
    return lines.first + tl.program_id(0) // programs, tl.program_id(0) % programs, programs


@triton.jit
def _source(buffers: BufferArgs, features: FeatureArgs, line: Tile, WIDTH: tl.constexpr) -> _Source:
    feature = load_feature(features, line)
    return _Source(feature, table_info(buffers, feature.table), tl.arange(0, WIDTH)[None, :])


@triton.jit
def _fetch(
    buffers: BufferArgs, features: FeatureArgs, source: _Source, ids: Tile, wanted: Tile
) -> _Fetched:
    row, live, bad = stored_rows(features, source.feature, ids, wanted)
    location = locate(buffers, source.table, row, live)
    words = load_words(buffers, location, live, source.feature.words, source.word, features.bits)
    was_on_host = live & (location.tier == HOST)
    return _Fetched(words.codes, words.header, live, bad.to(tl.int32), was_on_host.to(tl.int32))


@triton.jit
def _add_ids(
    buffers: BufferArgs,
    features: FeatureArgs,
    call: Call,
    source: _Source,
    sums: _Sums,
    position: Tile,
    end: Tile,
    COUNT: tl.constexpr,
) -> _Sums:
    """Add each bag's next COUNT ids. All loads of a kind are issued before any is waited for."""
    ids, fetched = (), ()
    for i in tl.static_range(COUNT):
        ids = ids + (load(call.batch.indices, position + i, position + i < end),)  # type: ignore
    for i in tl.static_range(COUNT):
        one = _fetch(buffers, features, source, ids[i], position + i < end)  # type: ignore
        fetched = fetched + (one,)  # type: ignore
    for i in tl.static_range(COUNT):
        weights = None
        if call.sample_weights is not None:
            weights = load(call.sample_weights, position + i, position + i < end)[:, None]
        # Triton 3.6 forgets the field names of a structure inside a plain tuple.
        sums = _add_rows(sums, _Fetched(*fetched[i]), weights, features.bits)  # type: ignore
    return sums


@triton.jit
def _add_rows(sums: _Sums, rows: _Fetched, weights: Tile, BITS: tl.constexpr) -> _Sums:
    scale, bias = scale_and_bias(rows.header, BITS)
    if weights is not None:
        # The weight of padding may be anything, and NaN times a row of zeros is not zero.
        weights = tl.where(rows.live[:, None], weights, 0.0)
        scale, bias = scale * weights, bias * weights
    fields = ()
    for field in tl.static_range(WORD_BITS // BITS):
        total = sums.fields[field] + codes_in(rows.codes, field, BITS) * scale
        fields = fields + (total,)  # type: ignore
    return _Sums(
        fields, sums.biases + bias, sums.bad_ids + rows.is_bad, sums.host_reads + rows.was_on_host
    )


@triton.jit
def _no_sums(BLOCK: tl.constexpr, WIDTH: tl.constexpr, BITS: tl.constexpr) -> _Sums:
    fields = ()
    for _ in tl.static_range(WORD_BITS // BITS):
        fields = fields + (tl.zeros((BLOCK, WIDTH), tl.float32),)  # type: ignore
    counts = tl.zeros((BLOCK,), tl.int32)
    return _Sums(fields, tl.zeros((BLOCK, 1), tl.float32), counts, counts)


@triton.jit
def _finish(
    features: FeatureArgs,
    counters: Counters,
    out: Aligned,
    source: _Source,
    sums: _Sums,
    line: Tile,
    live: Tile,
    factor: Tile,
) -> None:
    """Store the sums times `factor` in these lines of the output, and count what they met."""
    feature = source.feature
    width = features.output_width // features.vector * features.vector
    first = line.to(tl.int64)[:, None] * width + feature.column
    for field in tl.static_range(WORD_BITS // features.bits):
        column = field * feature.words + source.word
        mask = live[:, None] & (source.word < feature.words) & (column < feature.dim)
        store(out, first + column, (sums.fields[field] + sums.biases) * factor, mask)
    report(counters.faults, feature.number, tl.sum(sums.bad_ids), BAD_IDS)
    if counters.host_reads is not None:
        host_reads = tl.sum(sums.host_reads).to(tl.int64)
        add(counters.host_reads, 0, host_reads, host_reads > 0)


@kernel
def _pool_words(
    buffers: BufferArgs,
    features: FeatureArgs,
    counters: Counters,
    call: Call,
    lines: Stretch,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """A program sums BLOCK bags of one feature, each in the order of its ids."""
    line, program, _ = _place(lines)
    source = _source(buffers, features, line, WIDTH)
    bag = program * BLOCK + tl.arange(0, BLOCK)
    live = bag < call.size
    start, length, is_bad = check_bags(call.batch, source.feature.number * call.size + bag, live)
    end, longest = start + length, tl.max(length)
    unrolled = longest // UNROLL * UNROLL
    sums = _no_sums(BLOCK, WIDTH, features.bits)
    for done in range(0, unrolled, UNROLL):
        sums = _add_ids(buffers, features, call, source, sums, start + done, end, UNROLL)
    for done in range(unrolled, longest):
        sums = _add_ids(buffers, features, call, source, sums, start + done, end, 1)
    divisor = tl.where(source.feature.is_mean != 0, tl.maximum(length, 1), 1).to(tl.float32)
    _finish(features, counters, call.out, source, sums, bag, live, 1 / divisor[:, None])
    report(counters.faults, source.feature.number, tl.sum(is_bad.to(tl.int32)), BAD_BAGS)


@kernel
def _gather_words(
    buffers: BufferArgs,
    features: FeatureArgs,
    counters: Counters,
    call: Call,
    lines: Stretch,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """The programs of a feature take its blocks of ids in turn, and then check its bags."""
    line, program, programs = _place(lines)
    source = _source(buffers, features, line, WIDTH)
    own, stride = program * BLOCK, programs * BLOCK
    start, stop = span_of(call.batch, source.feature, call.size)
    for first in range(start + own, stop, stride):
        position = first + tl.arange(0, BLOCK)
        sums = _no_sums(BLOCK, WIDTH, features.bits)
        sums = _add_ids(buffers, features, call, source, sums, position, stop, 1)
        _finish(features, counters, call.out, source, sums, position, position < stop, 1.0)
    for first in range(own, call.size, stride):
        bag = first + tl.arange(0, BLOCK)
        bags = check_bags(call.batch, source.feature.number * call.size + bag, bag < call.size)
        report(counters.faults, source.feature.number, tl.sum(bags.bad.to(tl.int32)), BAD_BAGS)


@kernel
def _find_keys(
    buffers: BufferArgs,
    features: FeatureArgs,
    batch: BatchArgs,
    size: int,
    keys: Ptr,
    lines: Stretch,
    BLOCK: tl.constexpr,
) -> None:
    line, program, programs = _place(lines)
    feature = load_feature(features, line)
    is_cached = table_info(buffers, feature.table).first_entry >= 0
    first_key = table_field(buffers, feature.table, FIRST_KEY)
    start, stop = span_of(batch, feature, size)
    for first in range(start + program * BLOCK, stop, programs * BLOCK):
        position = first + tl.arange(0, BLOCK)
        wanted = (position < stop) & is_cached
        ids = stored_rows(features, feature, load(batch.indices, position, wanted), wanted)
        key = tl.where(ids.live, first_key + ids.row, buffers.no_key)
        store(keys, position, key, position < stop)
