"""Plans a TorchRec model, as `EmbeddingShardingPlanner` does."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._shard.sharding_spec import EnumerableShardingSpec, ShardMetadata

try:
    from torchrec.distributed import planner as stock
    from torchrec.distributed import types
    from torchrec.distributed.sharding_plan import get_default_sharders
    from torchrec.distributed.utils import optimizer_type_to_emb_opt_type
    from torchrec.modules.embedding_modules import EmbeddingBagCollection, EmbeddingCollection
    from torchrec.modules.embedding_tower import EmbeddingTower, EmbeddingTowerCollection
except ImportError as error:
    raise ImportError(
        f"planning a TorchRec model needs TorchRec ({error}): pip install 'sharded-tbe[torchrec]'"
    ) from error

from planners.collective import on_first_rank
from planners.hardware import Hardware
from planners.layouts import Layout
from planners.plan import Plan, TablePlan, make_plan
from planners.profile import Profile
from planners.spec import SHARDINGS, Constraint, Placement, TableSpec, Training, check_names

__all__ = ["ShardingPlanner", "profile_features", "to_sharding_plan"]

KERNELS: dict[Placement, str] = {"hbm": "fused", "uvm": "fused_uvm", "cached": "fused_uvm_caching"}
_PLACEMENTS = {kernel: placement for placement, kernel in KERNELS.items()} | {"dense": "hbm"}
# States of each of FBGEMM's optimizers: (one a row, one a weight).
_STATES = {
    "SGD": (0, 0),
    "EXACT_SGD": (0, 0),
    "EXACT_ADAGRAD": (0, 1),
    "ROWWISE_ADAGRAD": (1, 0),
    "EXACT_ROWWISE_ADAGRAD": (1, 0),
    "ADAM": (0, 2),
    "LAMB": (0, 2),
    "PARTIAL_ROWWISE_ADAM": (1, 1),
    "PARTIAL_ROWWISE_LAMB": (1, 1),
    "LARS_SGD": (0, 1),
}
_PASSED_ON = ("enforce_hbm", "stochastic_rounding", "bounds_check_mode", "output_dtype")
_NOT_HONOURED = (
    "num_poolings",
    "batch_sizes",
    "device_group",
    "key_value_params",
    "use_virtual_table",
)
_DENSE_COPIES = 6  # of each dense parameter: itself, gradient, DDP bucket, optimizer state, spare


@dataclass
class _Found:
    """A table of the model."""

    path: str
    name: str
    weight: nn.Parameter
    config: Any
    pooled: bool
    sharder: Any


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
        found = _find_tables(module, sharders)
        self.last_plan = self._make(module, found, None)
        return self._convert(self.last_plan, found)

    def collective_plan(
        self,
        module: nn.Module,
        sharders: Sequence[Any] | None = None,
        pg: dist.ProcessGroup | None = None,
    ) -> Any:
        """Plan on the group's first rank. All ranks get that plan, or raise its error."""
        found = _find_tables(module, sharders)
        self.last_plan = on_first_rank(lambda: self._make(module, found, pg), pg)
        return self._convert(self.last_plan, found)

    def _make(self, module: nn.Module, found: dict[str, _Found], pg: Any) -> Plan:
        known = {*found, *(table.name for table in found.values())}
        check_names("a constraint", self._constraints, known)
        check_names("skew", self._skew, known)
        hardware = _hardware(self._topology, pg)
        specs, pins, policies = [], {}, set()
        for key, table in found.items():
            given = _entry(self._constraints, key, table)
            factors = getattr(given, "pooling_factors", [1.0])
            rows, dim = table.weight.shape
            row_states, element_states = _states(table)
            data_type = getattr(getattr(table.config, "data_type", None), "name", "FP32")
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
                    group=repr(
                        (table.path, getattr(table.config, "pooling", ""), data_type, _fused(table))
                    ),
                )
            )
            pins[key] = _constraint(table, given, hardware.device)
            algorithm = getattr(getattr(given, "cache_params", None), "algorithm", None)
            policies.add(getattr(algorithm or _fused(table).get("cache_algorithm"), "name", None))
        sharded = {id(table.weight) for table in found.values()}
        dense = sum(p.nbytes for p in module.parameters() if id(p) not in sharded) * _DENSE_COPIES
        changes = {
            "dense_bytes": dense if self._dense_bytes is None else self._dense_bytes,
            "cache_policy": "lru" if "LRU" in policies else "lfu",
        }
        training = Training.model_validate(dict(self._training) | changes)
        return make_plan(specs, hardware, training, profile=self._profile, constraints=pins)

    def _convert(self, plan: Plan, found: dict[str, _Found]) -> Any:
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
        for name in _configs(module):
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
    found = _find_tables(module, None)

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


def _find_tables(module: nn.Module, sharders: Sequence[Any] | None) -> dict[str, _Found]:
    """The model's tables by name, or by `path.name` where several have one name."""
    by_type = {sharder.module_type: sharder for sharder in sharders or get_default_sharders()}

    def walk(path: str, child: nn.Module) -> Iterator[_Found]:
        if type(child) not in by_type:
            for name, inner in child.named_children():
                yield from walk(f"{path}.{name}" if path else name, inner)
            return
        if isinstance(child, EmbeddingTower | EmbeddingTowerCollection):
            raise ValueError(f"module {path!r}: embedding towers cannot be planned")
        sharder, configs = by_type[type(child)], _configs(child)
        pooled = not any(isinstance(m, EmbeddingCollection | nn.Embedding) for m in child.modules())
        for name, weight in sharder.shardable_parameters(child).items():
            yield _Found(path, name, weight, configs.get(name), pooled, sharder)

    tables = list(walk("", module))
    if not tables:
        raise ValueError("the model has no module that these sharders shard")
    uses = Counter(table.name for table in tables)
    return {t.name if uses[t.name] == 1 else f"{t.path}.{t.name}": t for t in tables}


def _configs(module: nn.Module) -> dict[str, Any]:
    configs = []
    for child in module.modules():
        if isinstance(child, EmbeddingBagCollection):
            configs += child.embedding_bag_configs()
        elif isinstance(child, EmbeddingCollection):
            configs += child.embedding_configs()
    return {config.name: config for config in configs}


def _entry(entries: Mapping[str, Any], key: str, table: _Found) -> Any:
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


def _fused(table: _Found) -> dict[str, Any]:
    """The table's `fused_params`, with what `apply_optimizer_in_backward` adds to them."""
    sharder = table.sharder
    sharder = getattr(sharder, "_e_sharder", None) or getattr(sharder, "_ebc_sharder", sharder)
    params = dict(getattr(sharder, "fused_params", None) or {})
    for optimizer in getattr(table.weight, "_optimizer_classes", ())[:1]:
        params |= table.weight._optimizer_kwargs[0]  # type: ignore[attr-defined]
        params["optimizer"] = optimizer_type_to_emb_opt_type(optimizer)
    return params


def _states(table: _Found) -> tuple[int, int]:
    params = _fused(table)
    optimizer = params.get("optimizer", "EXACT_SGD")
    if hasattr(optimizer, "state"):  # one of sharded_tbe.optim
        kinds = list(optimizer.state.values())
        return kinds.count("row"), kinds.count("element")
    name = getattr(optimizer, "name", optimizer)
    if name not in _STATES:
        raise ValueError(f"table {table.name!r}: the size of optimizer {name}'s state is unknown")
    counter = getattr(params.get("weight_decay_mode"), "name", None) == "COUNTER"
    return (3, 0) if counter else _STATES[name]


def _constraint(table: _Found, given: Any, device: str) -> Constraint:
    """What the user pinned; where they did not, whatever the table's sharder offers."""
    pins: dict[str, Any] = {}
    if isinstance(given, Constraint):
        pins = given.model_dump(exclude_none=True)
    elif given is not None:
        for name in _NOT_HONOURED:
            if getattr(given, name, None):
                raise ValueError(f"table {table.name!r}: the constraint {name} is not supported")
        if given.sharding_types:
            pins["sharding"] = tuple(given.sharding_types)
        if given.compute_kernels:
            pins["placement"] = tuple(_PLACEMENTS.get(k, k) for k in given.compute_kernels)
            if set(given.compute_kernels) == {"dense"}:
                pins.setdefault("sharding", "data_parallel")
            elif "dense" not in given.compute_kernels:
                offered = pins.get("sharding") or table.sharder.sharding_types(device)
                pins["sharding"] = tuple(s for s in offered if s != "data_parallel")
        if given.min_partition:
            pins["min_columns"] = given.min_partition
        if given.enforce_hbm:
            pins["placement"] = ("hbm",)
        if given.cache_params and "cached" in pins.get("placement", ["cached"]):
            pins["cache_fraction"] = given.cache_params.load_factor
    if "sharding" not in pins:
        # Replicas are dense parameters, which a frozen table cannot be.
        skipped = () if table.weight.requires_grad else ("data_parallel",)
        offered = table.sharder.sharding_types(device)
        pins["sharding"] = tuple(s for s in SHARDINGS if s in offered and s not in skipped)
    if "placement" not in pins and not pins.get("cache_fraction"):
        kernels = table.sharder.compute_kernels("table_wise", device)
        pins["placement"] = tuple(p for p, kernel in KERNELS.items() if kernel in kernels)
    try:
        return Constraint.model_validate(pins)
    except ValueError:
        raise ValueError(
            f"table {table.name!r}: no plan can follow its constraints, {pins}"
        ) from None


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
