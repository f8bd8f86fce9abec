"""Reads a TorchRec model's tables, with their optimizers and constraints."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import nn
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.utils import optimizer_type_to_emb_opt_type
from torchrec.modules.embedding_modules import EmbeddingBagCollection, EmbeddingCollection
from torchrec.modules.embedding_tower import EmbeddingTower, EmbeddingTowerCollection

from planners.spec import SHARDINGS, Constraint, Placement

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
_NOT_HONOURED = (
    "num_poolings",
    "batch_sizes",
    "device_group",
    "key_value_params",
    "use_virtual_table",
)


@dataclass
class Found:
    """A table of the model."""

    path: str
    name: str
    weight: nn.Parameter
    config: Any
    pooled: bool
    sharder: Any

    @cached_property
    def fused_params(self) -> dict[str, Any]:
        """The table's `fused_params`, with what `apply_optimizer_in_backward` adds to them."""
        sharder = self.sharder
        sharder = getattr(sharder, "_e_sharder", None) or getattr(sharder, "_ebc_sharder", sharder)
        params = dict(getattr(sharder, "fused_params", None) or {})
        for optimizer in getattr(self.weight, "_optimizer_classes", ())[:1]:
            params |= self.weight._optimizer_kwargs[0]  # type: ignore[attr-defined]
            params["optimizer"] = optimizer_type_to_emb_opt_type(optimizer)
        return params


def find_tables(module: nn.Module, sharders: Sequence[Any] | None) -> dict[str, Found]:
    """The model's tables by name, or by `path.name` where several have one name."""
    by_type = {sharder.module_type: sharder for sharder in sharders or get_default_sharders()}

    def walk(path: str, child: nn.Module) -> Iterator[Found]:
        if type(child) not in by_type:
            for name, inner in child.named_children():
                yield from walk(f"{path}.{name}" if path else name, inner)
            return
        if isinstance(child, EmbeddingTower | EmbeddingTowerCollection):
            raise ValueError(f"module {path!r}: embedding towers cannot be planned")
        sharder, configs = by_type[type(child)], configs_of(child)
        pooled = not any(isinstance(m, EmbeddingCollection | nn.Embedding) for m in child.modules())
        for name, weight in sharder.shardable_parameters(child).items():
            yield Found(path, name, weight, configs.get(name), pooled, sharder)

    tables = list(walk("", module))
    if not tables:
        raise ValueError("the model has no module that these sharders shard")
    uses = Counter(table.name for table in tables)
    return {t.name if uses[t.name] == 1 else f"{t.path}.{t.name}": t for t in tables}


def configs_of(module: nn.Module) -> dict[str, Any]:
    configs = []
    for child in module.modules():
        if isinstance(child, EmbeddingBagCollection):
            configs += child.embedding_bag_configs()
        elif isinstance(child, EmbeddingCollection):
            configs += child.embedding_configs()
    return {config.name: config for config in configs}


def states_of(table: Found) -> tuple[int, int]:
    params = table.fused_params
    optimizer = params.get("optimizer", "EXACT_SGD")
    if hasattr(optimizer, "state"):  # one of sharded_tbe.optim
        kinds = list(optimizer.state.values())
        return kinds.count("row"), kinds.count("element")
    name = getattr(optimizer, "name", optimizer)
    if name not in _STATES:
        raise ValueError(f"table {table.name!r}: the size of optimizer {name}'s state is unknown")
    counter = getattr(params.get("weight_decay_mode"), "name", None) == "COUNTER"
    return (3, 0) if counter else _STATES[name]


def constraint_of(table: Found, given: Any, device: str) -> Constraint:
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
