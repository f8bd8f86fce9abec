"""`ShardingPlanner`, which takes the place of TorchRec's `EmbeddingShardingPlanner`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import nn
from torchrec.distributed import types
from torchrec.distributed.comm import get_local_size
from torchrec.distributed.planner import ParameterConstraints

from planners.hardware import Hardware
from planners.model.profile import Profile
from planners.plan import Plan
from planners.search.planning import make_plan
from planners.spec import ON_WHOLE_HOSTS, Training, validated
from planners.torchrec.constraints import asks_for_lru, constraint_of, stated_ids_per_bag
from planners.torchrec.conversion import parameter_sharding
from planners.torchrec.tables import ModelTable, find_tables
from sharded_tbe._util.checks import check_names
from sharded_tbe._util.defaults import unstated
from sharded_tbe._util.ranks import on_first_rank
from sharded_tbe.errors import InvalidValueError
from sharded_tbe.sizing import PLANNED_PREFETCH

# These fields of `ParameterConstraints` do not affect the plan, and go into it as they are.
_PASSED_ON = ("enforce_hbm", "stochastic_rounding", "bounds_check_mode", "output_dtype")
# A dense parameter also has a gradient, a place in DDP's bucket and up to two optimizer states.
# One more copy is left for activations.
_DENSE_COPIES = 6
# The stock planner keeps the rest of a `Topology`'s memory in reserve too.
_TOPOLOGY_SHARE = 0.85
_COMPLAINT = "ShardingPlanner"
_UNSTATED_PREFETCH = unstated(1)


class ShardingPlanner:
    """Gives a `ShardingPlan` for our sharders or the stock ones; `last_plan` explains it.

    `topology` is a `Hardware` or TorchRec's `Topology`, of whose HBM 85% is the budget; by
    default it is detected. `constraints` holds `Constraint`s or TorchRec's
    `ParameterConstraints`. `skew` states Zipf exponents in place of a `profile`. `dense_bytes` is
    by default six times the size of the model's other parameters. Unless `prefetch` is stated, the
    plan raises it where a deep queue is faster.
    """

    def __init__(
        self,
        topology: Any = None,
        batch_size: int = 512,
        *,
        constraints: Mapping[str, Any] | None = None,
        profile: Profile | None = None,
        skew: Mapping[str, float] | None = None,
        prefetch: int = _UNSTATED_PREFETCH,
        accumulate: int = 1,
        dense_bytes: int | None = None,
    ) -> None:
        self._topology = topology
        self._constraints = dict(constraints or {})
        self._profile = profile
        self._skew = dict(skew or {})
        self._dense_bytes = dense_bytes
        training = {
            "batch_size": batch_size,
            "prefetch": prefetch,
            "deep_prefetch": prefetch is _UNSTATED_PREFETCH,
            "accumulate": accumulate,
        }
        self._training = validated(Training, training, _COMPLAINT)
        self.last_plan: Plan | None = None

    def plan(self, module: nn.Module, sharders: Sequence[Any] | None = None) -> Any:
        """Plan on this process alone."""
        tables = find_tables(module, sharders)
        self.last_plan = self._make_plan(module, tables, None)
        return self._sharding_plan(self.last_plan, tables)

    def collective_plan(
        self,
        module: nn.Module,
        sharders: Sequence[Any] | None = None,
        pg: dist.ProcessGroup | None = None,
    ) -> Any:
        """Plan on the group's first rank. All ranks get that plan, or raise its error."""
        tables = find_tables(module, sharders)
        self.last_plan = on_first_rank(lambda: self._make_plan(module, tables, pg), pg)
        return self._sharding_plan(self.last_plan, tables)

    def _make_plan(
        self, model: nn.Module, tables: dict[str, ModelTable], group: dist.ProcessGroup | None
    ) -> Plan:
        known = dict.fromkeys([*tables, *(table.name for table in tables.values())])
        check_names("a constraint", self._constraints, known, "table")
        check_names("skew", self._skew, known, "table")
        hardware = _hardware(self._topology, group)
        # Under srun we can tell the ranks of a host, where TorchRec only assumes that they are 8.
        hosts_differ = self._topology is None and hardware.local != get_local_size(hardware.ranks)
        avoided = ON_WHOLE_HOSTS if hosts_differ else ()

        specs, constraints = [], {}
        for key, table in tables.items():
            given = table.entry_in(self._constraints, key)
            skew = table.entry_in(self._skew, key)
            constraints[key] = constraint_of(table, given, hardware.device, avoided)
            specs.append(table.spec(key, stated_ids_per_bag(given), skew))
        training = self._training_of(model, tables)
        plan = make_plan(specs, hardware, training, profile=self._profile, constraints=constraints)

        for key, planned in plan.tables.items():
            if planned.sharding in avoided:
                raise InvalidValueError(
                    f"table {key!r}: {planned.sharding} needs TorchRec to know that a host has "
                    f"{hardware.local} ranks: set LOCAL_WORLD_SIZE={hardware.local} on every rank"
                )
        return plan

    def _training_of(self, model: nn.Module, tables: dict[str, ModelTable]) -> Training:
        """The planner's own settings, with those that follow from the model."""
        dense_bytes = self._dense_bytes
        if dense_bytes is None:
            sharded = {id(table.weight) for table in tables.values()}
            dense = (each for each in model.parameters() if id(each) not in sharded)
            dense_bytes = _DENSE_COPIES * sum(parameter.nbytes for parameter in dense)
        lru = any(
            asks_for_lru(table, table.entry_in(self._constraints, key))
            for key, table in tables.items()
        )
        changes = {"dense_bytes": dense_bytes, "cache_policy": "lru" if lru else "lfu"}
        return validated(Training, dict(self._training) | changes, _COMPLAINT)

    def _sharding_plan(self, plan: Plan, tables: dict[str, ModelTable]) -> Any:
        by_path: dict[str, Any] = defaultdict(types.EmbeddingModuleShardingPlan)
        for key, table in tables.items():
            sharding = parameter_sharding(plan.tables[key], plan.hardware, plan.hardware.device)
            given = table.entry_in(self._constraints, key)
            if isinstance(given, ParameterConstraints):
                sharding = _with_settings_of(given, sharding)
            setattr(sharding, PLANNED_PREFETCH, plan.training.prefetch)
            by_path[table.path][table.name] = sharding
        return types.ShardingPlan(dict(by_path))


def _with_settings_of(given: Any, sharding: Any) -> Any:
    """`sharding`, with what the table's `ParameterConstraints` say beyond where it goes."""
    settings = {name: getattr(given, name) for name in _PASSED_ON}
    if given.cache_params and sharding.cache_params:
        fraction = sharding.cache_params.load_factor
        settings["cache_params"] = replace(given.cache_params, load_factor=fraction)
    return replace(sharding, **settings)


def _hardware(topology: Any, group: dist.ProcessGroup | None) -> Hardware:
    if topology is None:
        return Hardware.detect(ranks=dist.get_world_size(group) if dist.is_initialized() else 1)
    if isinstance(topology, Hardware):
        return topology
    hbm = min(device.storage.hbm for device in topology.devices)
    ram_per_rank = min(device.storage.ddr for device in topology.devices)
    cuda = topology.compute_device == "cuda"
    return Hardware.detect(
        device=topology.compute_device,
        ranks=topology.world_size,
        ranks_per_host=topology.local_world_size,
        hbm=int(_TOPOLOGY_SHARE * (hbm if cuda else ram_per_rank)),
        host=ram_per_rank * topology.local_world_size if cuda else None,
    )
