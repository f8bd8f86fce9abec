"""Runs an optimizer's `update` function on rows whose gradients are summed."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl

from sharded_tbe.kernels.access import load, store
from sharded_tbe.kernels.buffers import BufferArgs, Buffers, Tiers
from sharded_tbe.kernels.launch import Ptr, Tile
from sharded_tbe.kernels.layout import FIRST_KEY, SEED, SLOTS, TableLayout
from sharded_tbe.kernels.lookup.rounding import PRECISIONS, Precision, round_torch, round_triton
from sharded_tbe.kernels.lowering import Bound
from sharded_tbe.kernels.portable import for_torch, for_triton
from sharded_tbe.kernels.rows import Located, Location, locate, read, table_field, table_info, write

# A number that a CUDA graph must read afresh in each replay is an fp64 scalar on the device.
Number: TypeAlias = float | torch.Tensor

_STEP_PERIOD = tl.constexpr(2**31)  # Kernels take the step as an int32.


class UpdateSpec(NamedTuple):
    """The part of an update that is compiled into the kernels."""

    function: tl.constexpr
    rounding: Precision | None  # None if weights are rounded to the nearest value.
    hyperparameter_count: tl.constexpr
    live_hyperparameters: tl.constexpr  # Bit i is set if hyperparameter i is on the device.
    is_step_live: tl.constexpr


class UpdateArgs(NamedTuple):
    """What kernels get of an `Update`."""

    spec: UpdateSpec
    hyperparameters: tuple[Number, ...]
    summary: Ptr
    step: Number


class Update(NamedTuple):
    """One step of a fused optimizer. Hyperparameters are on the device only if the step is."""

    function: Callable[..., Any]  # The optimizer's `update`.
    hyperparameters: tuple[Number, ...]
    summary: torch.Tensor | None  # See `Optimizer._summary`.
    step: int | torch.Tensor  # The first is 1.
    stochastic_rounding: bool

    def args(self, dtype: torch.dtype) -> UpdateArgs:
        step, values, live = self.step, self.hyperparameters, None
        if isinstance(step, int):
            step %= _STEP_PERIOD.value
        else:
            live = sum(torch.is_tensor(value) << i for i, value in enumerate(values))
        rounded_to = dtype if self.stochastic_rounding else None
        spec: Any = _spec(self.function, rounded_to, len(values), live)
        return UpdateArgs(spec, values, self.summary, step)


@cache
def _spec(
    function: Callable[..., Any], rounded_to: torch.dtype | None, count: int, live: int | None
) -> Bound:
    spec = UpdateSpec(
        function=tl.constexpr(for_triton(function)),
        rounding=None if rounded_to is None else PRECISIONS[rounded_to],
        hyperparameter_count=tl.constexpr(count),
        live_hyperparameters=tl.constexpr(live or 0),
        is_step_live=tl.constexpr(live is not None),
    )
    return Bound(spec)


def update_torch(
    buffers: Buffers, table: TableLayout, ids: torch.Tensor, gradients: torch.Tensor, update: Update
) -> None:
    """Update distinct rows of one table. The twin of `load_rows` and `update_rows`."""
    rows = Located(buffers, table, ids)
    weights = rows.read(buffers.weights).float()
    states = [rows.read(tiers).view(len(ids), -1) for tiers in buffers.states.values()]
    summary = () if update.summary is None else (update.summary,)
    weights, *states = for_torch(update.function)(
        weights, gradients, table.dim, *states, *map(float, update.hyperparameters), *summary
    )
    if update.stochastic_rounding:
        precision = PRECISIONS[buffers.dtype]
        weights = round_torch(weights, precision, table.seed, int(update.step), rows.ids)
    rows.write(buffers.weights, weights.to(buffers.dtype))
    for tiers, state in zip(buffers.states.values(), states, strict=True):
        rows.write(tiers, state[:, 0] if tiers.per_row else state)


class RowBlock(NamedTuple):
    """A block of distinct rows that are to be updated."""

    table: Tile
    key: Tile
    row: Tile
    dim: Tile
    location: Location
    live: Tile
    mask: Tile  # Of the elements: `[rows, width]`.


class LoadedRows(NamedTuple):
    """The weights and the state of a `RowBlock`, before the update."""

    block: RowBlock
    tiles: tuple[Tile, ...]  # The weights, and then each kind of state.


@triton.jit
def _read_state(buffers: BufferArgs, state: Tiers, block: RowBlock, columns: Tile) -> Tile:
    if state.per_row:
        return load(state.device, block.key, block.live)[:, None]
    else:
        return read(buffers, state, block.location, columns, block.mask)


@triton.jit
def _write_state(
    buffers: BufferArgs, state: Tiers, block: RowBlock, columns: Tile, values: Tile
) -> None:
    if state.per_row:
        store(state.device, block.key[:, None], values, block.live[:, None])
    else:
        write(buffers, state, block.location, columns, block.mask, values)


@triton.jit
def load_rows(buffers: BufferArgs, table: Tile, key: Tile, live: Tile, columns: Tile) -> LoadedRows:
    """Start to read rows and their state. Called early, the loads overlap the gradients' sum."""
    info = table_info(buffers, table)
    row = key - table_field(buffers, table, FIRST_KEY)
    mask = live[:, None] & (columns < info.dim[:, None])
    block = RowBlock(table, key, row, info.dim, locate(buffers, info, row, live), live, mask)
    tiles = (read(buffers, buffers.weights, block.location, columns, mask),)
    for i in tl.static_range(buffers.state_count):
        tiles = tiles + (_read_state(buffers, buffers.states[i], block, columns),)  # type: ignore
    return LoadedRows(block, tiles)


@triton.jit
def update_rows(
    buffers: BufferArgs, update: UpdateArgs, loaded: LoadedRows, columns: Tile, gradients: Tile
) -> None:
    """Apply the optimizer to loaded rows, and write them back to where they were found."""
    block = loaded.block
    # The function takes and returns the weights first, and then each kind of state.
    arguments = (loaded.tiles[0], gradients, block.dim.to(tl.float32)[:, None])
    for i in tl.static_range(buffers.state_count):
        arguments = arguments + (loaded.tiles[1 + i],)  # type: ignore
    for i in tl.static_range(update.spec.hyperparameter_count):
        if update.spec.live_hyperparameters >> i & 1:
            arguments = arguments + (load(update.hyperparameters[i], 0).to(tl.float32),)  # type: ignore
        else:
            arguments = arguments + (update.hyperparameters[i],)  # type: ignore
    if update.summary is not None:
        arguments = arguments + (load(update.summary, 0),)  # type: ignore
    results = update.spec.function(*arguments)
    weights = results[0]
    if update.spec.rounding is not None:
        seed = table_field(buffers, block.table, SEED)
        if update.spec.is_step_live:
            step = load(update.step, 0).to(tl.int64) % _STEP_PERIOD
        else:
            step = update.step
        weights = round_triton(weights, update.spec.rounding, seed, step, block.row, columns)

    # Several threads read a row's scalars and one of them writes, so all must have read by now.
    tl.debug_barrier()
    write(buffers, buffers.weights, block.location, columns, block.mask, weights)
    for i in tl.static_range(buffers.state_count):
        _write_state(buffers, buffers.states[i], block, columns, results[1 + i])
    if buffers.cache is not None:
        in_slot = block.live & (block.location.tier == SLOTS)
        store(buffers.cache.dirty, block.location.slot, 1, in_slot)
