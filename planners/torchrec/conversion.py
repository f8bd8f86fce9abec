"""Writes a plan in TorchRec's terms."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn
from torchrec.distributed import types

from planners.hardware import Hardware
from planners.model.layouts import ShardLayout
from planners.plan import Plan, TablePlan
from planners.torchrec.constraints import DENSE_KERNEL
from planners.torchrec.tables import table_configs
from sharded_tbe.distributed.fused_params import COMPUTE_KERNELS
from sharded_tbe.errors import InvalidValueError


def to_sharding_plan(
    plan: Plan, modules: Mapping[str, nn.Module], device_type: str, *, hbm_only: bool = False
) -> Any:
    """`plan` as a `ShardingPlan` for `modules`, the embedding collections by their path.

    `hbm_only` keeps the shardings and drops the placements, for stock sharders on CPU.
    """
    by_path = {}
    for path, module in modules.items():
        by_path[path] = types.EmbeddingModuleShardingPlan()
        for name in table_configs(module):
            table = plan.tables.get(f"{path}.{name}") or plan.tables.get(name)
            if table is None:
                raise InvalidValueError(f"the plan has no table {name!r}, of module {path!r}")
            if hbm_only:
                table = replace(table, placement="hbm", cache_fraction=None)
            by_path[path][name] = parameter_sharding(table, plan.hardware, device_type)
    return types.ShardingPlan(by_path)


def parameter_sharding(table: TablePlan, hardware: Hardware, device_type: str) -> Any:
    """One table's plan as TorchRec's `ParameterSharding`."""
    if table.sharding == "data_parallel":
        return types.ParameterSharding(table.sharding, DENSE_KERNEL, list(table.ranks))
    fraction = table.cache_fraction
    return types.ParameterSharding(
        table.sharding,
        COMPUTE_KERNELS[table.placement],
        list(table.ranks),
        types.EnumerableShardingSpec(_shard_metadata(table, hardware, device_type)),
        cache_params=types.CacheParams(load_factor=fraction) if fraction else None,
    )


def _shard_metadata(table: TablePlan, hardware: Hardware, device_type: str) -> list[Any]:
    layout = ShardLayout.of(table)
    shard_rows = layout.shard_rows(table.table.rows).astype(int).tolist()
    full_shard = shard_rows[0]
    columns = table.table.dim // layout.column_blocks
    shards = []
    for shard, (rank, rows) in enumerate(zip(table.ranks, shard_rows, strict=True)):
        column_block, row_block = divmod(shard, layout.group_size)
        first_row = min(row_block * full_shard, table.table.rows)
        device = f"cuda:{rank % hardware.local}" if device_type == "cuda" else device_type
        shards.append(
            types.ShardMetadata(
                shard_offsets=[first_row, column_block * columns],
                shard_sizes=[rows, columns],
                placement=f"rank:{rank}/{device}",
            )
        )
    return shards
