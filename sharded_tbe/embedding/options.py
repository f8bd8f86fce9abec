"""A module's constructor arguments, checked against each other."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from sharded_tbe._util.checks import check_choice, check_count
from sharded_tbe.embedding.monitors import CacheReport
from sharded_tbe.kernels.layout import Layout
from sharded_tbe.optim import Optimizer
from sharded_tbe.tables import BoundsCheck, Cache, Pooling, Table

MAX_TABLES = 2**20
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Settings:
    tables: tuple[Table, ...]
    fused: bool
    pooling: Pooling
    feature_table_map: tuple[int, ...]
    feature_names: Sequence[str] | None
    weights_dtype: torch.dtype
    output_dtype: torch.dtype
    seed: int
    bounds_check: BoundsCheck
    cache: Cache
    host_dir: str | os.PathLike[str] | None
    stats_interval: int
    stats_reporter: Callable[[CacheReport], object] | None
    check_accesses: bool

    def __post_init__(self) -> None:
        tables, features = self.tables, self.feature_table_map
        check_count("the number of tables", len(tables), 1, MAX_TABLES)
        if strangers := [t for t in tables if not isinstance(t, Table)]:
            raise TypeError(f"tables must be sharded_tbe.Table objects, not {strangers[0]!r}")
        if twice := [name for name, n in Counter(t.name for t in tables).items() if n > 1]:
            raise ValueError(f"two tables are named {twice[0]!r}")
        check_choice("pooling", self.pooling, Pooling)
        check_choice("bounds_check", self.bounds_check, BoundsCheck)
        check_count("stats_interval", self.stats_interval, 1, 2**62)
        check_count("the length of feature_table_map", len(features), 1, MAX_TABLES)
        for number in features:
            check_count("each entry of feature_table_map", number, 0, len(tables) - 1)
        if self.feature_names is not None and len(self.feature_names) != len(features):
            raise ValueError(
                f"feature_names has {len(self.feature_names)} names for {len(features)} features"
            )
        for name in ("weights_dtype", "output_dtype"):
            if getattr(self, name) not in _DTYPES:
                raise ValueError(f"{name} must be one of {_DTYPES}, not {getattr(self, name)!r}")
        if self.pooling == "none" and (odd := [t for t in tables if t.dim != tables[0].dim]):
            raise ValueError(
                f"pooling 'none' needs one dim for all tables, but {tables[0].name!r} has "
                f"{tables[0].dim} and {odd[0].name!r} has {odd[0].dim}"
            )

    def layout(self) -> Layout:
        # `torch.optim` writes rows where they lie, behind the back of any cache.
        def in_cache(table: Table) -> bool:
            return self.fused and self.cache._serves(table)

        return Layout(self.tables, self.feature_table_map, self.pooling, self.seed, in_cache)


def check_optimizer(optimizer: object, accumulate: int) -> None:
    check_count("accumulate", accumulate, 1, 2**31)
    if optimizer is None and accumulate != 1:
        raise ValueError("accumulate needs a fused optimizer; without one, .grad accumulates")
    if optimizer is not None and not (
        isinstance(optimizer, Optimizer) and hasattr(optimizer, "update")
    ):
        raise TypeError(
            f"optimizer must be like sharded_tbe.optim.SGD(lr=0.01), or None, not {optimizer!r}"
        )


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    if device is None:
        device = torch.get_default_device()
        if device.type == "cpu" and torch.cuda.is_available():
            device = "cuda"
    device = torch.device(device)
    if device.type not in ("cpu", "cuda", "meta"):
        raise ValueError(f"device must be cpu, cuda or meta, not {device}")
    if device.type != "cuda":
        return torch.device(device.type)
    if not torch.cuda.is_available():
        raise ValueError(f"device is {device}, but torch finds no CUDA device")
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())
