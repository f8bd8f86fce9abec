"""Turns what a user asks of a table, and what its sharder offers, into a `Constraint`."""

import statistics
from collections.abc import Collection
from typing import Any

from torchrec.distributed.planner import ParameterConstraints

from planners.spec import SHARDINGS, Constraint, Sharding, validated
from planners.torchrec.tables import ModelTable, enum_name
from sharded_tbe.distributed.fused_params import COMPUTE_KERNELS, PLACEMENTS
from sharded_tbe.errors import InvalidTypeError, InvalidValueError

# The kernel of a data-parallel table, which is an ordinary parameter in HBM.
DENSE_KERNEL = "dense"
_NOT_SUPPORTED = (
    "num_poolings",
    "batch_sizes",
    "device_group",
    "key_value_params",
    "use_virtual_table",
)
# `ParameterConstraints` has these pooling factors unless the user states others.
_DEFAULT_POOLING_FACTORS = [1.0]


def constraint_of(
    table: ModelTable, given: Any, device: str, avoided: Collection[Sharding] = ()
) -> Constraint:
    """What the user pinned. Where they did not, whatever the sharder offers but the `avoided`."""
    offered = [each for each in table.sharder.sharding_types(device) if each not in avoided]
    if not table.weight.requires_grad:
        # Replicas are dense parameters, which a frozen table cannot be.
        offered = [each for each in offered if each != "data_parallel"]

    pins: dict[str, Any]
    if given is None:
        pins = {}
    elif isinstance(given, Constraint):
        pins = given.model_dump(exclude_none=True)
    elif isinstance(given, ParameterConstraints):
        pins = _translated(table, given, offered)
    else:
        raise InvalidTypeError(
            f"table {table.name!r}: a constraint must be a planners.Constraint or TorchRec's "
            f"ParameterConstraints, not {given!r}"
        )

    pins.setdefault("sharding", tuple(each for each in SHARDINGS if each in offered))
    if "placement" not in pins and not pins.get("cache_fraction"):
        kernels = table.sharder.compute_kernels("table_wise", device)
        pins["placement"] = tuple(
            placement for placement, kernel in COMPUTE_KERNELS.items() if kernel in kernels
        )
    complaint = f"table {table.name!r}: no plan can follow its constraints, {pins}"
    return validated(Constraint, pins, complaint)


def stated_ids_per_bag(given: Any) -> float | None:
    """The mean of the pooling factors in a table's constraint, if the user stated any."""
    factors = getattr(given, "pooling_factors", None)
    if not factors or factors == _DEFAULT_POOLING_FACTORS:
        return None
    return statistics.fmean(factors)


def asks_for_lru(table: ModelTable, given: Any) -> bool:
    """Whether the table's constraint, or else its `fused_params`, choose an LRU cache."""
    algorithm = getattr(getattr(given, "cache_params", None), "algorithm", None)
    return enum_name(algorithm or table.fused_params.get("cache_algorithm")) == "LRU"


def _translated(table: ModelTable, given: Any, offered: list[str]) -> dict[str, Any]:
    """TorchRec's `ParameterConstraints` as the fields of a `Constraint`."""
    for name in _NOT_SUPPORTED:
        if getattr(given, name, None):
            raise InvalidValueError(f"table {table.name!r}: the constraint {name} is not supported")
    pins: dict[str, Any] = {}
    if given.sharding_types:
        pins["sharding"] = tuple(given.sharding_types)
    if kernels := given.compute_kernels:
        # A kernel that we lack keeps its name, under which `Constraint` then refuses it.
        placements = {**PLACEMENTS, DENSE_KERNEL: "hbm"}
        pins["placement"] = tuple(placements.get(kernel, kernel) for kernel in kernels)
        if set(kernels) == {DENSE_KERNEL}:
            pins.setdefault("sharding", "data_parallel")
        elif DENSE_KERNEL not in kernels:
            shardings = pins.get("sharding", offered)
            pins["sharding"] = tuple(each for each in shardings if each != "data_parallel")
    if given.min_partition:
        pins["min_columns"] = given.min_partition
    if given.enforce_hbm:
        pins["placement"] = ("hbm",)
    if given.cache_params and "cached" in pins.get("placement", ["cached"]):
        pins["cache_fraction"] = given.cache_params.load_factor
    return pins
