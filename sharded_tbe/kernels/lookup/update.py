"""Runs an optimizer's `update` function on rows whose gradients are summed."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from sharded_tbe.kernels.access import load, store
from sharded_tbe.kernels.launch import Aligned, Ptr, Tile
from sharded_tbe.kernels.layout import KEY, PLACE, SEED, Place
from sharded_tbe.kernels.lookup.rounding import round_torch, round_triton
from sharded_tbe.kernels.rows import Located, Store, describe, locate, read, write


class Step(NamedTuple):
    """One step of a fused optimizer."""

    update: Callable[..., Any]
    numbers: tuple[float, ...]
    summary: torch.Tensor | None
    serial: int  # the first step is 1
    stochastic: bool


def _on_tensors(op: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda *args: op(*map(torch.as_tensor, args))


_NAMES = ("sqrt", "exp", "log", "abs", "floor", "where", "minimum", "maximum")
_TORCH_AS_TL = SimpleNamespace(sum=torch.sum, **{n: _on_tensors(getattr(torch, n)) for n in _NAMES})


@cache
def _for_torch(update: Any) -> Callable[..., Any]:
    """A copy of `update` in which Triton's language is played by torch."""
    scope = {k: _TORCH_AS_TL if v is tl else v for k, v in update.__globals__.items()}
    return FunctionType(update.__code__, scope, closure=update.__closure__)


@cache
def for_triton(update: Callable[..., Any]) -> Any:
    return triton.jit(update)


def update_torch(
    rows: Store, place: Place, keys: torch.Tensor, gradients: torch.Tensor, step: Step
) -> None:
    keys = keys.long()
    where = Located(rows, place, keys - place.key)
    states = [
        plane[0].index_select(0, keys)[:, None] if name in rows.per_row else where.read(plane)
        for name, plane in rows.states.items()
    ]
    extra = () if step.summary is None else (step.summary,)
    weights, *states = _for_torch(step.update)(
        where.read(rows.weights), gradients, place.dim, *states, *step.numbers, *extra
    )
    dtype = rows.weights[0].dtype
    if step.stochastic:
        weights = round_torch(weights, dtype, place.seed, step.serial, where.ids)
    where.write(rows.weights, weights.to(dtype))
    for (name, plane), state in zip(rows.states.items(), states, strict=True):
        if name in rows.per_row:
            plane[0].index_copy_(0, keys, state[:, 0])
        else:
            where.write(plane, state)


@triton.jit
def begin(
    rows: Aligned, table: Tile, key: Tile, live: Tile, columns: Tile,
    VECTOR: tl.constexpr, PER_ROW: tl.constexpr,
) -> Tile:  # fmt: skip
    """Start reading rows and their state, so that the loads overlap the sum of the gradients."""
    place = describe(rows, table, VECTOR)
    row = key - load(rows.places, table * PLACE + KEY)
    where = locate(rows, place, row, live, VECTOR)
    mask = live[:, None] & (columns < place[0][:, None])
    values = (read(rows.weights, where, columns, mask, VECTOR).to(tl.float32),)
    for i in tl.static_range(len(rows.states)):
        if PER_ROW >> i & 1:
            values = values + (load(rows.states[i][0], key, live)[:, None],)  # type: ignore[assignment]  # noqa: RUF005
        else:
            values = values + (read(rows.states[i], where, columns, mask, VECTOR),)  # type: ignore[assignment]  # noqa: RUF005
    return values, where, row, place[0], mask


@triton.jit
def finish(
    rows: Aligned, begun: Tile, table: Tile, key: Tile, live: Tile, columns: Tile,
    gradients: Tile, numbers: Ptr, summary: Ptr, step: Tile, UPDATE: tl.constexpr,
    VECTOR: tl.constexpr, PER_ROW: tl.constexpr, BITS: tl.constexpr, LOWEST: tl.constexpr,
) -> None:  # fmt: skip
    values, where, row, dim, mask = begun
    arguments = (values[0], gradients, dim.to(tl.float32)[:, None])
    for i in tl.static_range(1, len(values)):
        arguments = arguments + (values[i],)  # type: ignore[assignment]  # noqa: RUF005
    if summary is None:
        new = UPDATE(*arguments, *numbers)
    else:
        new = UPDATE(*arguments, *numbers, load(summary, step * 0))
    weights = new[0]
    if BITS > 0:
        seed = load(rows.places, table * PLACE + SEED)
        weights = round_triton(weights, seed, step, row, columns, BITS, LOWEST)
    # Several threads read one row's scalars and one of them writes: all must have read.
    tl.debug_barrier()
    write(rows.weights, where, columns, mask, weights, VECTOR)
    for i in tl.static_range(len(rows.states)):
        if PER_ROW >> i & 1:
            store(rows.states[i][0], key[:, None], new[1 + i], live[:, None])
        else:
            write(rows.states[i], where, columns, mask, new[1 + i], VECTOR)
    if len(rows.cache) > 0:
        store(rows.cache[1], where[2], 1, live & (where[0] == 2))
