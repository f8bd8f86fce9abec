"""Plans a TorchRec model, as `EmbeddingShardingPlanner` does."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._shard.sharding_spec import EnumerableShardingSpec, ShardMetadata
from torchrec.distributed import planner as stock
from torchrec.distributed import types

from planners.collective import on_first_rank
from planners.hardware import Hardware
from planners.model.layouts import Layout
from planners.model.profile import Profile
from planners.plan import Plan, TablePlan
from planners.search.planning import make_plan
from planners.spec import TableSpec, Training, check_names
from planners.torchrec.tables import (
    KERNELS,
    Found,
    configs_of,
    constraint_of,
    find_tables,
    states_of,
)

_PASSED_ON = ("enforce_hbm", "stochastic_rounding", "bounds_check_mode", "output_dtype")
_DENSE_COPIES = 6  # of each dense parameter: itself, gradient, DDP bucket, optimizer state, spare


class ShardingPlanner:
    """Gives a `ShardingPlan` for our sharders or the stock ones; `last_plan` explains it.

    `topology` is a `Hardware` or TorchRec's `Topology`, of whose HBM 85% is the budget; by
    default it is detected. `constraints` holds `Constraint`s or TorchRec's
    `ParameterConstraints`. `skew` states Zipf exponents in place of a `profile`. `dense_bytes` is
    by default six times the size of the model's other parameters.
    """

    def __init__(
        self,
        topology: Any = None,
        batch_size: int = 512,
        *,
        constraints: Mapping[str, Any] | None = None,
        profile: Profile | None = None,
        skew: Mapping[str, float] | None = None,
        prefetch: int = 1,
        accumulate: int = 1,
        dense_bytes: int | None = None,
    ) -> None:
        self._topology, self._profile, self._dense_bytes = topology, profile, dense_bytes
        self._constraints, self._skew = dict(constraints or {}), dict(skew or {})
        self._training = Training(batch_size=batch_size, prefetch=prefetch, accumulate=accumulate)
        self.last_plan: Plan | None = None

    def plan(self, module: nn.Module, sharders: Sequence[Any] | None = None) -> Any:
        """Plan on this process alone."""
        found = find_tables(module, sharders)
        self.last_plan = self._make(module, found, None)
        return self._convert(self.last_plan, found)

    def collective_plan(
        self,
        module: nn.Module,
        sharders: Sequence[Any] | None = None,
        pg: dist.ProcessGroup | None = None,
    ) -> Any:
        """Plan on the group's first rank. All ranks get that plan, or raise its error."""
        found = find_tables(module, sharders)
        self.last_plan = on_first_rank(lambda: self._make(module, found, pg), pg)
        return self._convert(self.last_plan, found)

    def _make(self, module: nn.Module, found: dict[str, Found], pg: Any) -> Plan:
        known = {*found, *(table.name for table in found.values())}
        check_names("a constraint", self._constraints, known)
        check_names("skew", self._skew, known)
        hardware = _hardware(self._topology, pg)
        specs, pins, policies = [], {}, set()
        for key, table in found.items():
            given = _entry(self._constraints, key, table)
            factors = getattr(given, "pooling_factors", [1.0])
            rows, dim = table.weight.shape
            row_states, element_states = states_of(table)
            data_type = getattr(getattr(table.config, "data_type", None), "name", "FP32")
            pooling = getattr(table.config, "pooling", "")
            specs.append(
                TableSpec(
                    name=key,
                    rows=rows,
                    dim=dim,
                    features=len(getattr(table.config, "feature_names", ())) or 1,
                    ids_per_bag=None if factors == [1.0] else sum(factors) / len(factors),
                    skew=_entry(self._skew, key, table),
                    pooled=table.pooled,
                    weight_bytes=4 if data_type == "FP32" else 2,
                    row_states=row_states,
                    element_states=element_states,
                    frozen=not table.weight.requires_grad,
                    group=repr((table.path, pooling, data_type, table.fused_params)),
                )
            )
            pins[key] = constraint_of(table, given, hardware.device)
            algorithm = getattr(getattr(given, "cache_params", None), "algorithm", None)
            policies.add(
                getattr(algorithm or table.fused_params.get("cache_algorithm"), "name", None)
            )
        sharded = {id(table.weight) for table in found.values()}
        dense = sum(p.nbytes for p in module.parameters() if id(p) not in sharded) * _DENSE_COPIES
        changes = {
            "dense_bytes": dense if self._dense_bytes is None else self._dense_bytes,
            "cache_policy": "lru" if "LRU" in policies else "lfu",
        }
        training = Training.model_validate(dict(self._training) | changes)
        return make_plan(specs, hardware, training, profile=self._profile, constraints=pins)

    def _convert(self, plan: Plan, found: dict[str, Found]) -> Any:
        modules: dict[str, Any] = {}
        for key, table in found.items():
            sharding = _sharding(plan.tables[key], plan.hardware, plan.hardware.device)
            given = _entry(self._constraints, key, table)
            if isinstance(given, stock.ParameterConstraints):
                sharding = replace(sharding, **{name: getattr(given, name) for name in _PASSED_ON})
                if given.cache_params and sharding.cache_params:
                    fraction = sharding.cache_params.load_factor
                    sharding.cache_params = replace(given.cache_params, load_factor=fraction)
            modules.setdefault(table.path, types.EmbeddingModuleShardingPlan())[table.name] = (
                sharding
            )
        return types.ShardingPlan(modules)


def to_sharding_plan(
    plan: Plan, modules: Mapping[str, nn.Module], device_type: str, *, hbm_only: bool = False
) -> Any:
    """`plan` as a `ShardingPlan` for `modules`, the embedding collections by their path.

    `hbm_only` keeps the shardings and drops the placements, for stock sharders on CPU.
    """
    result = {}
    for path, module in modules.items():
        result[path] = types.EmbeddingModuleShardingPlan()
        for name in configs_of(module):
            key = f"{path}.{name}" if f"{path}.{name}" in plan.tables else name
            if key not in plan.tables:
                raise ValueError(f"the plan has no table {name!r}")
            table = plan.tables[key]
            if hbm_only:
                table = replace(table, placement="hbm", cache_fraction=None)
            result[path][name] = _sharding(table, plan.hardware, device_type)
    return types.ShardingPlan(result)


def profile_features(module: nn.Module, batches: Iterable[Any]) -> Profile:
    """Profile the tables of `module` over `KeyedJaggedTensor`s; those with no key are left out."""
    found = find_tables(module, None)

    def by_table(features: Any) -> tuple[int, dict[str, torch.Tensor]]:
        ids = {name: jagged.values().cpu() for name, jagged in features.to_dict().items()}
        parts = {
            key: [ids[f] for f in t.config.feature_names if f in ids] for key, t in found.items()
        }
        keyed.update(key for key, values in parts.items() if values)
        return features.stride(), {
            key: torch.cat(values) for key, values in parts.items() if values
        }

    keyed: set[str] = set()
    rows = {key: len(table.weight) for key, table in found.items()}
    profile = Profile.from_batches(rows, map(by_table, batches))
    if not keyed:
        raise ValueError("no key of the sample is a feature of the model's tables")
    return profile.model_copy(
        update={"tables": {k: t for k, t in profile.tables.items() if k in keyed}}
    )


def _entry(entries: Mapping[str, Any], key: str, table: Found) -> Any:
    return entries.get(key, entries.get(table.name))


def _hardware(topology: Any, pg: Any) -> Hardware:
    if topology is None:
        return Hardware.detect(ranks=dist.get_world_size(pg) if dist.is_initialized() else 1)
    if isinstance(topology, Hardware):
        return topology
    storage = [device.storage for device in topology.devices]
    hbm, ddr = min(s.hbm for s in storage), min(s.ddr for s in storage)
    cuda = topology.compute_device == "cuda"
    return Hardware.detect(
        device=topology.compute_device,
        ranks=topology.world_size,
        ranks_per_host=topology.local_world_size,
        hbm=int(0.85 * (hbm if cuda else ddr)),
        host=ddr * topology.local_world_size if cuda else None,
    )


def _sharding(table: TablePlan, hardware: Hardware, device_type: str) -> Any:
    if table.sharding == "data_parallel":
        return types.ParameterSharding(table.sharding, "dense", list(table.ranks))
    layout = Layout(table.sharding, len(table.ranks) // table.column_shards, table.column_shards)
    rows, width = (
        layout.rows(table.table.rows).astype(int).tolist(),
        table.table.dim // layout.columns,
    )
    shards = []
    for i, rank in enumerate(table.ranks):
        column, part = divmod(i, layout.span)
        device = f"cuda:{rank % hardware.local}" if device_type == "cuda" else device_type
        offsets = [min(part * rows[0], table.table.rows), column * width]
        shards.append(ShardMetadata(offsets, [rows[i], width], f"rank:{rank}/{device}"))
    fraction = table.cache_fraction
    return types.ParameterSharding(
        table.sharding,
        KERNELS[table.placement],
        list(table.ranks),
        EnumerableShardingSpec(shards),
        cache_params=types.CacheParams(load_factor=fraction) if fraction else None,
    )
