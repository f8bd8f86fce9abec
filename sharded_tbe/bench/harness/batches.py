"""Batches of ids for a workload, drawn on the device that will read them."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from sharded_tbe.bench.harness.workloads import Workload

# Primes above any table's rows, so that multiplying by one permutes the rows.
_SCATTER = 2_654_435_761
_DRIFT = 2_246_822_519


class Inputs(NamedTuple):
    """The arguments of a forward pass, in FBGEMM's layout."""

    indices: Tensor
    offsets: Tensor
    per_sample_weights: Tensor | None
    batch_size_per_feature_per_rank: list[list[int]] | None

    def split(self, workload: Workload) -> tuple[Tensor, ...]:
        """The ids of each feature."""
        ends = list(itertools.accumulate(workload.batch_sizes))[:-1]
        return self.indices.tensor_split(self.offsets[ends].tolist())


def draw(workload: Workload, device: torch.device, seed: int = 0) -> Iterator[Inputs]:
    """An endless stream of fresh batches. They share their bag lengths and sample weights."""
    generator = torch.Generator(device).manual_seed(seed)

    def uniform(count: int) -> Tensor:
        return torch.rand(count, generator=generator, device=device, dtype=torch.float64)

    bags = torch.tensor(workload.batch_sizes, device=device)
    tables = torch.arange(len(bags), device=device).repeat_interleave(bags)
    lengths = torch.tensor([f.ids_per_bag for f in workload.features], device=device)[tables]
    if workload.ragged:
        lengths = (uniform(len(lengths)) * (2 * lengths + 1)).long()
    id_type = getattr(torch, workload.id_type)
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).to(id_type)
    tables = tables.repeat_interleave(lengths)
    rows = torch.tensor([f.rows for f in workload.features], device=device)[tables]
    weights = uniform(len(rows)).float() if workload.weighted else None
    sizes = [[size] for size in workload.batch_sizes] if workload.variable_batch else None

    ranks = (_zipf(uniform(len(rows)), rows, workload.skew) for _ in itertools.count())
    stream = ranks if workload.misses is None else _forced(next(ranks), tables, workload)
    for step, rank in enumerate(stream):
        ids = rank * _SCATTER
        if workload.lifetime:
            # Each rank has a phase of its own, so the hot set turns over evenly.
            ids += (step + ids % workload.lifetime) // workload.lifetime * _DRIFT
        yield Inputs((ids % rows).to(id_type), offsets, weights, sizes)


def _zipf(uniform: Tensor, rows: Tensor, skew: float) -> Tensor:
    """Ranks from 0: the inverse CDF of the density x**-skew on [1, rows + 1), rounded down."""
    end = rows.double() + 1
    power = 1 - skew
    x = end**uniform if power == 0 else ((end**power - 1) * uniform + 1) ** (1 / power)
    return torch.minimum(x.long(), rows) - 1


def _forced(first: Tensor, tables: Tensor, workload: Workload) -> Iterator[Tensor]:
    """Repeat the pattern of `first`, with `misses` in 256 of its distinct rows new each time.

    For the first half of the warm-up every row is new, which fills the cache. The last two steps
    of a warm-up never fill: a repeated row that found no slot beside the last such batch, which
    was still in flight, would miss in a timed step.
    """
    assert workload.misses is not None
    patterns = [
        first[tables == t].unique(return_inverse=True) for t in range(len(workload.features))
    ]
    spent = [0] * len(patterns)
    filling_steps = min(workload.warmup // 2, workload.warmup - 2)
    for step in itertools.count():
        misses = 256 if step < filling_steps else workload.misses
        parts = []
        for t, (feature, (distinct, uses)) in enumerate(
            zip(workload.features, patterns, strict=True)
        ):
            count = len(distinct)
            if feature.large and feature.rows > count:
                new = (spent[t] + uses // 256 * misses + uses % 256) % (feature.rows - count)
                uses = torch.where(uses % 256 < misses, count + new, uses)
                spent[t] += -(-count // 256) * misses
            parts.append(uses)
        yield torch.cat(parts)


def output_gradient(workload: Workload, batch: Inputs) -> Tensor:
    """A seeded gradient in the shape of the workload's output."""
    dims = [f.dim for f in workload.features]
    shape: tuple[int, ...] = (workload.batch_size, sum(dims))
    if workload.pooling == "none":
        shape = (len(batch.indices), dims[0])
    elif workload.variable_batch:
        shape = (sum(b * d for b, d in zip(workload.batch_sizes, dims, strict=True)),)
    device = batch.indices.device
    return torch.randn(shape, device=device, generator=torch.Generator(device).manual_seed(1))
