"""Dense models: `model(dense [B, inputs], pooled [B, sum of dims])` gives logits `[B]`."""

import itertools
import os
import pkgutil
import sys
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sharded_tbe.jobs.config.job import Job, ModelConfig


def _mlp(widths: Sequence[int]) -> nn.Sequential:
    layers = ((nn.Linear(a, b), nn.ReLU()) for a, b in itertools.pairwise(widths))
    return nn.Sequential(*itertools.chain.from_iterable(layers))


def _head(widths: Sequence[int]) -> nn.Sequential:
    return _mlp(widths).extend(nn.Sequential(nn.Linear(widths[-1], 1), nn.Flatten(0)))


class DLRM(nn.Module):
    """Dot products of every pair of features. Narrow features are projected to the widest."""

    def __init__(self, dense_inputs: int, dims: list[int], config: ModelConfig) -> None:
        super().__init__()
        self.dims, self.dim = dims, max(dims)
        self.bottom = _mlp([dense_inputs, *config.bottom, self.dim]) if dense_inputs else None
        self.widen = nn.ModuleList(
            nn.Identity() if dim == self.dim else nn.Linear(dim, self.dim, bias=False)
            for dim in dims
        )
        count = len(dims) + bool(dense_inputs)
        row, column = torch.tril_indices(count, count, offset=-1)
        self.pairs: Tensor
        self.register_buffer("pairs", row * count + column, persistent=False)
        self.top = _head([self.dim + count * (count - 1) // 2, *config.top])

    def forward(self, dense: Tensor, pooled: Tensor) -> Tensor:
        if min(self.dims) < self.dim:
            parts = zip(self.widen, pooled.split(self.dims, 1), strict=True)
            pooled = torch.cat([widen(part) for widen, part in parts], 1)
        vectors = pooled.unflatten(1, (len(self.dims), self.dim))
        if self.bottom is None:
            first_order = vectors.sum(1)
        else:
            first_order = self.bottom(dense)
            vectors = torch.cat([first_order[:, None], vectors], 1)
        products = (vectors @ vectors.mT).flatten(1).index_select(1, self.pairs)
        return self.top(torch.cat([first_order, products], 1))


class DCN(nn.Module):
    """DLRM-DCNv2: low-rank cross layers over all features side by side."""

    def __init__(self, dense_inputs: int, dims: list[int], config: ModelConfig) -> None:
        super().__init__()
        self.bottom = _mlp([dense_inputs, *config.bottom, max(dims)]) if dense_inputs else None
        width, rank = sum(dims) + (max(dims) if dense_inputs else 0), config.cross_rank
        self.cross = nn.ModuleList(
            nn.Sequential(nn.Linear(width, rank, bias=False), nn.Linear(rank, width))
            for _ in range(config.cross_layers)
        )
        self.top = _head([width, *config.top])

    def forward(self, dense: Tensor, pooled: Tensor) -> Tensor:
        crossed = first = (
            pooled if self.bottom is None else torch.cat([self.bottom(dense), pooled], 1)
        )
        for layer in self.cross:
            crossed = crossed + first * layer(crossed)
        return self.top(crossed)


def build_model(job: Job) -> nn.Module:
    """The job's dense model, whose initial weights depend only on the job's seed."""
    config, dense_inputs, dims = job.model, job.data.num_dense, job.feature_dims
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(job.seed)
        if config.type in ("dlrm", "dcn"):
            kind = DLRM if config.type == "dlrm" else DCN
            return kind(dense_inputs, list(dims.values()), config)
        if os.getcwd() not in sys.path:  # as under `python -m`
            sys.path.append(os.getcwd())
        try:
            model = pkgutil.resolve_name(config.type)(dense_inputs, dims, **config.options)
        except (ImportError, AttributeError, TypeError) as error:
            raise ValueError(f"model.type: cannot build {config.type}: {error}") from error
    if not isinstance(model, nn.Module):
        raise ValueError(f"model.type: {config.type} gave {model!r}, not a torch.nn.Module")
    return model
