"""A planning problem: the checked inputs, and the ways in which each table can be sharded."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from planners.hardware import Hardware
from planners.model.cost import Shards
from planners.model.layouts import ShardLayout, allowed_layouts
from planners.model.memory import OUTPUT_BYTES, ModuleWidths, input_id_bytes, move_bytes
from planners.model.popularity import Array
from planners.model.profile import Profile, TableProfile
from planners.model.traffic import Traffic
from planners.spec import Constraint, TableSpec, Training
from sharded_tbe._util.checks import check_names
from sharded_tbe.errors import InvalidTypeError, InvalidValueError
from sharded_tbe.sizing import SWEEP_ROWS

MAX_TABLES = 20_000
_FREE = Constraint()


class Problem:
    """All that a plan is made from. The lists have one entry per table, in the order given."""

    def __init__(
        self,
        tables: Sequence[TableSpec],
        hardware: Hardware,
        training: Training,
        profile: Profile | None = None,
        constraints: Mapping[str, Constraint] | None = None,
    ) -> None:
        constraints = constraints or {}
        sampled = profile.tables if profile else {}
        _check_inputs(tables, sampled, constraints)
        self.tables = list(tables)
        self.hardware = hardware
        self.training = training
        self.profile = profile
        self.constraints = [constraints.get(table.name, _FREE) for table in tables]
        self.traffic = [
            Traffic(table, sampled.get(table.name), training, hardware.ranks) for table in tables
        ]
        widths = _widths_by_group(tables)
        # A table's alternatives are its layouts, each in device memory, in host memory or in both.
        self.alternatives = [
            _alternatives(traffic, constraint, hardware, widths[traffic.table.group])
            for traffic, constraint in zip(self.traffic, self.constraints, strict=True)
        ]
        self.path_weights = _path_weights(training, hardware)
        own_batch_bytes = _own_batch_bytes(self.traffic, training) if hardware.ranks > 1 else 0
        # This is the part of a rank's memory for batches that does not depend on its shards.
        self.fixed_batch_bytes = own_batch_bytes + _shared_sweep_bytes(self.traffic, widths)
        # Each rank spends this much HBM wherever the tables go.
        self.reserved_bytes = self.fixed_batch_bytes + training.dense_bytes

    def on(self, hardware: Hardware, training: Training | None = None) -> "Problem":
        """The same tables on other hardware, and perhaps trained otherwise."""
        names = (table.name for table in self.tables)
        constraints = dict(zip(names, self.constraints, strict=True))
        return Problem(self.tables, hardware, training or self.training, self.profile, constraints)

    def alternative(self, table: int, layout: ShardLayout, on_host: bool) -> Shards | None:
        """The table in this layout and memory, if its pins allow that."""
        for shards in self.alternatives[table]:
            if shards.layout == layout and shards.on_host == on_host:
                return shards
        return None

    def most_host_bytes(self) -> float:
        """The host memory of all ranks, if every table that may be there is."""
        on_host = (next((s for s in each if s.on_host), None) for each in self.alternatives)
        return sum(s.table.rows * s.row_bytes * s.layout.column_blocks for s in on_host if s)

    def overlapped_ms(self, issue: ArrayLike, lookup: ArrayLike, transfer: ArrayLike) -> Array:
        """The time that these three parts of a step take together: that of its longest path."""
        return np.tensordot(self.path_weights, np.array([issue, lookup, transfer]), 1).max(0)


def check_table_count(tables: int) -> None:
    if not 1 <= tables <= MAX_TABLES:
        raise InvalidValueError(f"a plan takes 1 to {MAX_TABLES:,} tables, not {tables:,}")


def _check_inputs(
    tables: Sequence[TableSpec],
    sampled: Mapping[str, TableProfile],
    constraints: Mapping[str, Constraint],
) -> None:
    check_table_count(len(tables))
    names = Counter(table.name for table in tables)
    for name, count in names.items():
        if count > 1:
            raise InvalidValueError(f"two tables are named {name!r}")
    check_names("a constraint", constraints, names, "table")
    for name, constraint in constraints.items():
        if not isinstance(constraint, Constraint):
            raise InvalidTypeError(
                f"table {name!r}: a constraint must be a planners.Constraint, not {constraint!r}"
            )
    check_names("the profile", sampled, names, "table")
    for table in tables:
        if table.name in sampled and sampled[table.name].rows != table.rows:
            raise InvalidValueError(
                f"table {table.name!r} has {table.rows:,} rows, but had "
                f"{sampled[table.name].rows:,} in the profile: profile the data again"
            )


def _widths_by_group(tables: Sequence[TableSpec]) -> dict[str, ModuleWidths]:
    members = defaultdict(list)
    for table in tables:
        members[table.group].append(table)
    return {group: ModuleWidths.of(each) for group, each in members.items()}


def _alternatives(
    traffic: Traffic, constraint: Constraint, hardware: Hardware, widths: ModuleWidths
) -> list[Shards]:
    placements = constraint.placements
    may_be_on_host = any(placement != "hbm" for placement in placements)
    found = []
    for layout in allowed_layouts(traffic.table, constraint, hardware):
        if "hbm" in placements:
            found.append(Shards(traffic, layout, on_host=False, hardware=hardware, widths=widths))
        if may_be_on_host and not layout.replicated:
            found.append(Shards(traffic, layout, on_host=True, hardware=hardware, widths=widths))
    return found


def _path_weights(training: Training, hardware: Hardware) -> Array:
    """[paths, 3]: how much of the issue, lookup and transfer time lies on each path of a step.

    The CPU issues kernels while the device runs them. With prefetch, transfers also run beside
    lookups; without it, the two are one path. A path counts its own parts in full, and of the
    others the share that it does not hide.
    """
    costs = hardware.costs
    if training.prefetch:
        own_parts = [[1, 0, 0], [costs.launch_share, 1, 0], [0, costs.contention, 1]]
    else:
        own_parts = [[1, 0, 0], [costs.launch_share, 1, 1]]
    return 1 - costs.overlap * (1 - np.array(own_parts, float))


def _shared_sweep_bytes(tables: Sequence[Traffic], widths: Mapping[str, ModuleWidths]) -> int:
    """At most what the moves of a sweep take beyond those of one batch. They have a fixed limit."""
    further_batches = tables[0].cache.most_batches_per_sweep - 1
    ids = sum(traffic.ids_per_example * traffic.global_batch_size for traffic in tables)
    return round(min(further_batches * ids, SWEEP_ROWS) * max(map(move_bytes, widths.values())))


def _own_batch_bytes(tables: Sequence[Traffic], training: Training) -> int:
    """A rank's own examples: the ids that it sends, and the vectors and gradients that it gets."""
    per_example = 0.0
    for traffic in tables:
        table = traffic.table
        vectors = table.features if table.pooled else traffic.ids_per_example
        id_bytes = input_id_bytes(table) * traffic.ids_per_example * (training.prefetch + 1)
        per_example += id_bytes + 2 * OUTPUT_BYTES * table.dim * vectors
    return round(per_example * training.batch_size)
